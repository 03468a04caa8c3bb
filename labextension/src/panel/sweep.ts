import { appearanceSettings } from "../chart/settings";
import { button, element, icon, setText } from "../dom";
import { Board } from "./board";
import { ContactNote, shownState } from "./contact";
import { ICONS } from "./controls";
import type { Feed } from "./feed";
import { Output } from "./output";
import type { Preferences } from "./preferences";
import { type Sweep, hasEnded } from "./protocol";
import { repliesTo } from "./replies";
import { TrialTable } from "./trials";

/** Builds a sweep's panel: its trials' curves laid over each other, and a row for each trial. */
export function createSweep(feed: Feed, preferences: Preferences, signal: AbortSignal) {
  const { send } = feed;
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
  const contact = new ContactNote();
  const board = new Board(send, preferences, signal);
  const settings = appearanceSettings(preferences, () => board.draw());
  const table = new TrialTable(send, preferences, showSweep);
  const output = new Output(send, preferences, "Trial");
  const root = element(
    "section",
    { class: "nbc nbc-panel nbc-sweep", "data-lm-suppress-shortcuts": "true" },
    element("header", {}, element("div", { class: "nbc-title" }, name, state, summary), controls),
    ...[bar, contact.node, table.node, output.node, board.node, settings],
  );

  function showSweep(): void {
    const sweep = feed.snapshot?.status as Sweep;
    const shown = shownState(feed, sweep.state, sweep.closed);
    const ended = hasEnded(shown) || shown === "unknown";
    root.ariaLabel = `Sweep ${sweep.name}`;
    root.dataset.state = shown;
    setText(name, sweep.name);
    setText(state, shown);
    setText(summary, sweep.tally);
    controls.hidden = ended;
    controls.disabled = sweep.halted;
    contact.update(feed, shown, sweep);
    fill.style.width = `${100 * (sweep.state === "finished" ? 1 : sweep.done)}%`;
    bar.ariaValueNow = String(Math.round(100 * sweep.done));
    table.update(shown === "unknown" ? inDoubt(sweep) : sweep);
    const open = sweep.trials.find(({ number }) => number === preferences.outputRank);
    output.update(open?.events ?? 0, feed.contact !== "gone");
  }

  function showCurves(): void {
    board.setCurves(feed.curves);
    settings.hidden = board.node.hidden;
    showSweep();
  }

  feed.listen({ status: showSweep, curves: showCurves, reply: repliesTo(board, output) }, signal);
  showCurves();
  return root;
}

function inDoubt(sweep: Sweep): Sweep {
  const trials = sweep.trials.map((trial) =>
    hasEnded(trial.state) || ["skipped", "pruned"].includes(trial.state)
      ? trial
      : { ...trial, state: "unknown", note: "", can_stop: false },
  );
  return { ...sweep, trials };
}
