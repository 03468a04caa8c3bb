import { appearanceSettings } from "../chart/settings";
import { button, element, icon, setText } from "../dom";
import { Board } from "./board";
import { ICONS } from "./controls";
import { follow } from "./following";
import { Output } from "./output";
import type { Preferences } from "./preferences";
import { type Model, type Send, hasEnded } from "./protocol";
import { TrialTable } from "./trials";
import { CONTROLS_BLOCKED } from "./view";

/** Builds a sweep's panel: its trials' curves laid over each other, and a row for each trial. */
export function createSweep(model: Model, preferences: Preferences, signal: AbortSignal) {
  const send: Send = (request) => model.send(request);
  const name = element("span", { class: "nbc-name" });
  const state = element("span", { class: "nbc-state", role: "status" });
  const summary = element("span", { class: "nbc-summary" });
  const stop = () => send({ type: "control", action: "stop" });
  const stopAll = button(stop, "nbc-button", icon(ICONS.stop), "Stop all");
  stopAll.dataset.action = "stop";
  stopAll.title = "End training, begin no more trials, and keep the best so far";
  const controls = element("fieldset", { class: "nbc-controls" }, stopAll);
  const fill = element("div");
  const bar = element(
    "div",
    { class: "nbc-bar", role: "progressbar", "aria-label": "Trials ended" },
    fill,
  );
  const blocked = element("div", { class: "nbc-note nbc-blocked" }, CONTROLS_BLOCKED);
  const board = new Board(send, preferences, signal);
  const settings = appearanceSettings(preferences, () => board.draw());
  const table = new TrialTable(send, preferences, showSweep);
  const output = new Output(send, preferences, "Trial");
  const root = element(
    "section",
    { class: "nbc nbc-panel nbc-sweep", "data-lm-suppress-shortcuts": "true" },
    element("header", {}, element("div", { class: "nbc-title" }, name, state, summary), controls),
    ...[bar, blocked, table.node, output.node, board.node, settings],
  );

  function showSweep(): void {
    const sweep = model.get("sweep");
    if (!sweep) return;
    const ended = sweep.closed || hasEnded(sweep.state);
    const shownState = sweep.closed && !hasEnded(sweep.state) ? "detached" : sweep.state;
    root.ariaLabel = `Sweep ${sweep.name}`;
    root.dataset.state = shownState;
    setText(name, sweep.name);
    setText(state, shownState);
    setText(summary, sweep.tally);
    controls.hidden = ended;
    controls.disabled = !sweep.controls_work || sweep.halted;
    blocked.hidden = ended || sweep.controls_work;
    fill.style.width = `${100 * (sweep.state === "finished" ? 1 : sweep.done)}%`;
    bar.ariaValueNow = String(Math.round(100 * sweep.done));
    table.update(sweep);
    const open = sweep.trials.find(({ number }) => number === preferences.outputRank);
    output.update({ ...sweep, output_count: open?.events ?? 0 });
  }

  function showCurves(): void {
    board.setCurves(model.get("curves"));
    settings.hidden = board.node.hidden;
  }

  const changes = { "change:sweep": showSweep, "change:curves": showCurves };
  follow(model, signal, { board, output }, changes);
  showCurves();
  showSweep();
  return root;
}
