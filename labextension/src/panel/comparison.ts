import { appearanceSettings } from "../chart/settings";
import { lineColor } from "../chart/theme";
import { element, setText } from "../dom";
import { plural } from "../format";
import { Board } from "./board";
import { shownState } from "./contact";
import type { Feed } from "./feed";
import type { Preferences } from "./preferences";
import { type Compared, type ComparedRun, type Reply, hasEnded } from "./protocol";

/** Builds the view of `%cluster compare`: the panel's charts, and a switch for each run. */
export function createComparison(feed: Feed, preferences: Preferences, signal: AbortSignal) {
  const runs = () => (feed.snapshot?.status as Compared).runs;
  const board = new Board(feed.send, preferences, signal);
  const settings = appearanceSettings(preferences, () => board.draw());
  const empty = element("div", { class: "nbc-muted" });
  const facts = runs().map(() => element("span"));

  function runSwitch({ name }: ComparedRun, color: number): HTMLElement {
    const box = element("input", { type: "checkbox", "aria-label": name });
    box.checked = !preferences.hiddenLines.has(name);
    box.addEventListener("change", () => {
      preferences.hiddenLines[box.checked ? "delete" : "add"](name);
      board.draw();
    });
    const style = `--nbc-swatch: var(${lineColor(color)})`;
    return element("label", { style }, box, element("b", {}, name), facts[color] ?? "");
  }

  function status(): void {
    runs().forEach(({ state, epochs }, at) => {
      const shown = shownState(feed, state, false);
      if (facts[at]) setText(facts[at], epochs ? `${shown} · ${plural(epochs, "epoch")}` : shown);
    });
    const mayCome = runs().some(({ state }) => !hasEnded(state));
    setText(empty, mayCome ? "The curves appear with their first points." : "There are no curves.");
  }

  function curves(): void {
    board.setCurves(feed.curves);
    settings.hidden = board.node.hidden;
    empty.hidden = !board.node.hidden;
    status();
  }

  function reply(message: Reply, points: DataView): void {
    if (message.type === "detail") board.setDetail(message.window, message.charts, points);
  }

  feed.listen({ status, curves, reply }, signal);
  curves();
  return element(
    "section",
    {
      class: "nbc nbc-panel",
      "aria-label": "Comparison of runs",
      "data-lm-suppress-shortcuts": "true",
    },
    element("div", { class: "nbc-compared" }, ...runs().map(runSwitch)),
    ...[empty, board.node, settings],
  );
}
