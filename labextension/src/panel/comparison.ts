import { appearanceSettings } from "../chart/settings";
import { lineColor } from "../chart/theme";
import { element } from "../dom";
import { plural } from "../format";
import { Board } from "./board";
import type { Preferences } from "./preferences";
import type { ComparedRun, Model, Reply } from "./protocol";

/** Builds the view of `%cluster compare`: the panel's charts, and a switch for each run. */
export function createComparison(model: Model, preferences: Preferences, signal: AbortSignal) {
  const board = new Board((request) => model.send(request), preferences, signal);

  function runSwitch({ name, state, epochs }: ComparedRun, color: number): HTMLElement {
    const box = element("input", { type: "checkbox", "aria-label": name });
    box.checked = !preferences.hiddenLines.has(name);
    box.addEventListener("change", () => {
      preferences.hiddenLines[box.checked ? "delete" : "add"](name);
      board.draw();
    });
    const facts = epochs ? `${state} · ${plural(epochs, "epoch")}` : state;
    const style = `--nbc-swatch: var(${lineColor(color)})`;
    return element("label", { style }, box, element("b", {}, name), facts);
  }

  function receive(reply: Reply, [points]: DataView[]): void {
    if (reply.type === "detail" && points) board.setDetail(reply.window, reply.charts, points);
  }

  model.on("msg:custom", receive);
  signal.addEventListener("abort", () => model.off("msg:custom", receive));
  board.setCurves(model.get("curves"));
  return element(
    "section",
    {
      class: "nbc nbc-panel",
      "aria-label": "Comparison of runs",
      "data-lm-suppress-shortcuts": "true",
    },
    element("div", { class: "nbc-compared" }, ...(model.get("runs") ?? []).map(runSwitch)),
    board.node,
    appearanceSettings(preferences, () => board.draw()),
  );
}
