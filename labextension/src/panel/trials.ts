import { lineColor } from "../chart/theme";
import { button, element, setText } from "../dom";
import type { Preferences } from "./preferences";
import type { Send, Sweep, Trial } from "./protocol";

interface Column {
  heading: string;
  text: (trial: Trial) => string;
  key: (trial: Trial) => number | string;
  /** Its first click puts the highest value first. */
  reversed?: boolean;
}

const collator = new Intl.Collator("en", { numeric: true });

function columnsOf({ names, metric, maximize, best }: Sweep): Column[] {
  const params = names.map((heading, index): Column => {
    const text = (trial: Trial) => trial.params[index]?.[0] ?? "";
    return { heading, text, key: (trial) => trial.params[index]?.[1] ?? text(trial) };
  });
  const value = ({ number, value }: Trial) => (number === best ? `${value} · best` : value || "–");
  const state = ({ state, note }: Trial) => (note ? `${state}: ${note}` : state);
  return [
    { heading: "Trial", text: ({ number }) => `#${number}`, key: ({ number }) => number },
    ...params,
    { heading: metric, text: value, key: ({ place }) => place, reversed: maximize },
    { heading: "Epochs", text: ({ epochs }) => String(epochs), key: ({ epochs }) => epochs },
    { heading: "State", text: state, key: ({ state }) => state },
  ];
}

/** Numbers come before text. */
function compare(a: number | string, b: number | string): number {
  if (typeof a === "number") return typeof b === "number" ? a - b : -1;
  return typeof b === "number" ? 1 : collator.compare(a, b);
}

class Row {
  readonly node: HTMLElement;
  private readonly texts: HTMLElement[];
  private readonly drawn = element("input", { type: "checkbox" });
  private readonly output: HTMLElement;
  private readonly stop: HTMLButtonElement;

  constructor(trial: number, columns: number, send: Send, onOutput: () => void) {
    this.drawn.ariaLabel = `Draw trial ${trial}`;
    this.drawn.addEventListener("change", () =>
      send({ type: "draw", trial, on: this.drawn.checked }),
    );
    this.output = button(onOutput, "nbc-link", "Output");
    this.output.ariaLabel = `Output of trial ${trial}`;
    this.stop = button(() => send({ type: "stop", trial }), "nbc-link nbc-bad", "Stop");
    this.stop.ariaLabel = `Stop trial ${trial}`;
    this.texts = Array.from({ length: columns }, () => element("span"));
    const cells = this.texts.map((text) => element("div", { role: "cell" }, text));
    cells[0]?.prepend(this.drawn);
    const actions = element("div", { role: "cell" }, this.output, this.stop);
    this.node = element("div", { role: "row", "data-trial": String(trial) }, ...cells, actions);
  }

  update(trial: Trial, columns: Column[], sweep: Sweep, outputOpen: boolean): void {
    this.texts.forEach((node, at) => setText(node, (node.title = columns[at]?.text(trial) ?? "")));
    const hasBegun = trial.state !== "waiting" && trial.state !== "skipped";
    this.node.dataset.state = trial.state;
    this.node.classList.toggle("nbc-best", trial.number === sweep.best);
    this.node.style.setProperty("--nbc-swatch", `var(${lineColor(trial.color ?? 0)})`);
    // The kernel has the last word, but an update that crosses a click must not undo it.
    const drawn = String(trial.color !== null);
    if (this.drawn.dataset.drawn !== drawn) this.drawn.checked = trial.color !== null;
    this.drawn.dataset.drawn = drawn;
    this.drawn.disabled = !hasBegun;
    this.output.style.visibility = hasBegun ? "" : "hidden";
    this.output.ariaExpanded = String(outputOpen);
    this.stop.style.visibility = trial.can_stop && !sweep.closed ? "" : "hidden";
  }
}

/** A row for each trial. Not a <table>, which JupyterLab restyles inside HTML output. */
export class TrialTable {
  readonly node = element("div", { class: "nbc-trials", role: "table", "aria-label": "Trials" });
  private readonly head = element("div", { role: "row" });
  private readonly headings: HTMLElement[] = [];
  private readonly rows = new Map<number, Row>();

  constructor(
    private readonly send: Send,
    private readonly preferences: Preferences,
    private readonly onChange: () => void,
  ) {}

  update(sweep: Sweep): void {
    const columns = columnsOf(sweep);
    this.showHeadings(columns);
    const { column, descending } = this.preferences.order;
    const key = columns[column]?.key ?? (() => 0);
    const sorted = [...sweep.trials].sort(
      (a, b) => compare(key(a), key(b)) * (descending ? -1 : 1),
    );
    sorted.forEach((trial, index) => {
      const row = this.rowOf(trial.number, columns.length);
      row.update(trial, columns, sweep, trial.number === this.preferences.outputRank);
      // Moving a row drops the keyboard's focus, so those in place are left alone.
      const present = this.node.children.item(index + 1);
      if (present !== row.node) this.node.insertBefore(row.node, present);
    });
  }

  private showHeadings(columns: Column[]): void {
    if (this.headings.length === 0) {
      this.headings.push(...columns.map((_, at) => button(() => this.sortBy(at), "nbc-link")));
      const cells = this.headings.map((node) => element("div", { role: "columnheader" }, node));
      this.head.append(...cells, element("div", { role: "columnheader" }));
      this.node.style.setProperty("--nbc-columns", String(columns.length - 1));
      this.node.append(this.head);
    }
    const { column, descending } = this.preferences.order;
    this.headings.forEach((node, at) => {
      setText(node, columns[at]?.heading ?? "");
      const direction = descending === Boolean(columns[at]?.reversed) ? "ascending" : "descending";
      if (node.parentElement) node.parentElement.ariaSort = at === column ? direction : null;
    });
  }

  private sortBy(column: number): void {
    const { order } = this.preferences;
    this.preferences.order = { column, descending: order.column === column && !order.descending };
    this.onChange();
  }

  private rowOf(trial: number, columns: number): Row {
    const toggleOutput = () => {
      this.preferences.outputRank = this.preferences.outputRank === trial ? null : trial;
      this.onChange();
    };
    const row = this.rows.get(trial) ?? new Row(trial, columns, this.send, toggleOutput);
    this.rows.set(trial, row);
    return row;
  }
}
