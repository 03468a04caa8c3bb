import { appearanceSettings } from "../chart/settings";
import { button, element, setText } from "../dom";
import { plural } from "../format";
import { Board } from "./board";
import { Controls } from "./controls";
import { follow } from "./following";
import { Output } from "./output";
import type { Preferences } from "./preferences";
import { ProgressBar, TimeSplit, progressText } from "./progress";
import { type Model, type Send, type Status, hasEnded } from "./protocol";
import { RankTable } from "./ranks";

export const CONTROLS_BLOCKED =
  "These controls cannot work here: the kernel takes no clicks while this cell blocks it, as " +
  "under %%time. Use Interrupt to stop training, or run the cell with --background.";

/** Builds a panel that follows `model` until `signal` aborts. */
export function createPanel(model: Model, preferences: Preferences, signal: AbortSignal) {
  const send: Send = (request) => model.send(request);
  const toggleOutput = (rank: number) => {
    preferences.outputRank = preferences.outputRank === rank ? null : rank;
    showStatus();
  };

  const name = element("span", { class: "nbc-name" });
  const state = element("span", { class: "nbc-state", role: "status" });
  const summary = element("span", { class: "nbc-summary" });
  const outputLink = button(() => toggleOutput(preferences.outputRank ?? 0), "nbc-link", "Output");
  const controls = new Controls(send);
  const bar = new ProgressBar();
  const blocked = element("div", { class: "nbc-note nbc-blocked" }, CONTROLS_BLOCKED);
  const recovery = element("div", { class: "nbc-note nbc-recovery", role: "status" });
  const alert = element("div", { class: "nbc-note nbc-alert", role: "alert" });
  const board = new Board(send, preferences, signal);
  const settings = appearanceSettings(preferences, () => board.draw());
  const split = new TimeSplit();
  const footer = element("div", { class: "nbc-footer" }, settings, split.node);
  const ranks = new RankTable(toggleOutput);
  const output = new Output(send, preferences);
  const root = element(
    "section",
    // Without this, JupyterLab would take keys pressed in the panel as notebook commands.
    { class: "nbc nbc-panel", "data-lm-suppress-shortcuts": "true" },
    element(
      "header",
      {},
      element("div", { class: "nbc-title" }, name, state, summary, outputLink),
      controls.node,
    ),
    ...[bar.node, blocked, recovery, alert, board.node, footer, ranks.node, output.node],
  );

  function showStatus(): void {
    const status = model.get("status");
    const ended = status.closed || hasEnded(status.state);
    const hasCharts = model.get("curves").charts.length > 0;
    if (
      preferences.outputRank &&
      !status.ranks.some(({ rank }) => rank === preferences.outputRank)
    ) {
      preferences.outputRank = null;
    }
    const quiet = !status.progress && !hasCharts;
    root.ariaLabel = `Run ${status.name}`;
    // Closed before the run's end, the panel no longer knows the run's state.
    const shownState = status.closed && !hasEnded(status.state) ? "detached" : status.state;
    root.dataset.state = shownState;
    root.classList.toggle("nbc-quiet", quiet);
    setText(name, status.name);
    setText(state, shownState);
    setText(summary, progressText(status, ended) || rankCount(status));
    setText(alert, status.refusal || (quiet ? "" : status.failure));
    outputLink.hidden = !quiet || status.ranks.length === 0;
    outputLink.ariaExpanded = String(preferences.outputRank !== null);
    // Before training begins there is nothing to pause or set, but a run can leave the line.
    const canLeave = Boolean(status.queued) && status.controls_work;
    controls.node.hidden = ended || !(status.progress ?? canLeave);
    root.classList.toggle("nbc-only-stop", !status.progress);
    setText(recovery, status.recovery);
    recovery.hidden = ended || !status.recovery;
    blocked.hidden = controls.node.hidden || status.controls_work;
    alert.hidden = !alert.textContent;
    bar.node.hidden = quiet;
    settings.hidden = !hasCharts;
    ranks.node.hidden = status.ranks.length === 0 || (quiet && preferences.outputRank === null);
    controls.node.disabled = !status.controls_work;
    controls.update(status);
    bar.update(status);
    split.update(status.progress?.split);
    footer.hidden = settings.hidden && split.node.hidden;
    ranks.update(status, preferences.outputRank);
    output.update(status);
    board.setMarks(status.marks);
  }

  function showCurves(): void {
    board.setCurves(model.get("curves"));
    showStatus();
  }

  const changes = { "change:status": showStatus, "change:curves": showCurves };
  follow(model, signal, { board, output }, changes);
  showCurves();
  return root;
}

function rankCount({ ranks }: Status): string {
  return ranks.length ? plural(ranks.length, "rank") : "";
}
