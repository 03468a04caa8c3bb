import { lineColor } from "../../chart/theme";
import { button, element, setText } from "../../dom";
import type { Preferences } from "../preferences";
import { progressText } from "../progress";
import { type Send, hasEnded } from "../protocol";
import type { Family, Member } from "./protocol";

class Row {
  readonly node: HTMLElement;
  private readonly drawn = element("input", { type: "checkbox", title: "Show its curves" });
  private readonly label = element("label");
  private readonly state = element("span", { class: "nbc-state" });
  private readonly facts = element("span", { class: "nbc-muted" });
  private readonly notice = element("div", { class: "nbc-muted" });
  private readonly trouble = element("div", { class: "nbc-bad", role: "alert" });
  private readonly held = element("span", { class: "nbc-held" }, "in the notebook");
  private readonly pick = element("input", { type: "radio" });
  private readonly stop: HTMLElement;

  constructor({ id, name }: Member, group: string, table: MemberTable) {
    const { hiddenLines } = table.preferences;
    this.drawn.checked = !hiddenLines.has(id);
    this.drawn.ariaLabel = `Curves of ${name}`;
    this.drawn.addEventListener("change", () => {
      hiddenLines[this.drawn.checked ? "delete" : "add"](id);
      table.onHide();
    });
    this.label.append(this.drawn, element("b", { title: name }, name));
    this.pick.name = group;
    this.pick.ariaLabel = `Use the model of ${name}`;
    this.pick.addEventListener("change", () => table.pick(id, false));
    this.stop = button(() => table.send({ type: "stop_run", run: id }), "nbc-link", "Stop");
    this.stop.ariaLabel = `Stop ${name}`;
    const cells = [
      [this.label],
      [this.state],
      [this.facts, this.notice, this.trouble],
      [this.stop],
      [element("label", {}, this.pick, "Use its model")],
      [this.held],
    ];
    this.node = element(
      "div",
      { role: "row", "data-run": name },
      ...cells.map((cell) => element("div", { role: "cell" }, ...cell)),
    );
  }

  update(member: Member, picked: string | null, isKnown: boolean): void {
    const state = hasEnded(member.state) || isKnown ? member.state : "unknown";
    const ended = hasEnded(state) || !isKnown;
    const progress = progressText(member, ended, { brief: true });
    this.node.dataset.state = state;
    this.label.style.setProperty("--nbc-swatch", `var(${lineColor(member.color ?? 0)})`);
    this.label.style.paddingLeft = `${14 * Math.min(member.depth, 6)}px`;
    this.drawn.style.visibility = member.color === null ? "hidden" : "";
    setText(this.state, state);
    setText(this.facts, [member.origin, progress].filter(Boolean).join(" · "));
    setText(this.notice, member.notice);
    setText(this.trouble, member.trouble);
    this.trouble.hidden = !member.trouble;
    this.stop.hidden = ended;
    this.pick.checked = member.id === picked && isKnown;
    this.pick.disabled = !member.can_pick || !isKnown;
    this.held.hidden = !member.is_held || !isKnown;
  }
}

/** A row for a run and for each of its parents and forks, and whose model the notebook has. */
export class MemberTable {
  private readonly rows = new Map<string, Row>();
  private readonly group = `nbc-${Math.random().toString(36).slice(2)}`;
  private readonly table = element("div", {
    class: "nbc-members",
    role: "table",
    "aria-label": "This run and its forks",
  });
  private readonly holding = element("div", { class: "nbc-holding", role: "status" });
  private readonly spared = element("span");
  private readonly overwrite = button(() => this.pick(this.last, true), "nbc-link", "Overwrite");
  private readonly warning = element("div", { class: "nbc-note", role: "status" });
  readonly node = element("div", { class: "nbc-family" }, this.table, this.holding, this.warning);
  /** The run to which the warning refers. */
  private last = "";

  constructor(
    readonly send: Send,
    readonly preferences: Preferences,
    readonly onHide: () => void,
  ) {
    this.warning.append(this.spared, " ", this.overwrite);
  }

  update(family: Family, isKnown: boolean): void {
    const { runs, picked, holding, spared, problem } = family;
    this.node.hidden = runs.length < 2;
    if (this.node.hidden) return;
    runs.forEach((member, at) => {
      const row = this.rows.get(member.id) ?? new Row(member, this.group, this);
      this.rows.set(member.id, row);
      row.update(member, picked, isKnown);
      // A row that is moved loses the keyboard's focus, so only new ones are.
      if (!row.node.parentNode) this.table.insertBefore(row.node, this.table.children[at] ?? null);
    });
    this.last = spared?.run ?? "";
    const left = spared && `Not set, as later cells have given them other values: ${spared.names}.`;
    setText(this.holding, isKnown ? holding.trim() : "");
    setText(this.spared, [problem, left].filter(Boolean).join(" "));
    this.overwrite.hidden = !spared;
    this.warning.hidden = !this.spared.textContent || !isKnown;
  }

  pick(run: string, overwrite: boolean): void {
    this.send({ type: "pick", run, overwrite });
  }
}
