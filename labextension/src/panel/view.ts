import { appearanceSettings } from "../chart/settings";
import { button, element, setText } from "../dom";
import { plural } from "../format";
import { Board } from "./board";
import { ContactNote, shownState } from "./contact";
import { Controls } from "./controls";
import type { Feed } from "./feed";
import { Forks } from "./forks/forks";
import { Gallery } from "./media/gallery";
import { Output } from "./output";
import type { Preferences } from "./preferences";
import { ProgressBar, TimeSplit, progressText } from "./progress";
import { type Status, hasEnded } from "./protocol";
import { RankTable } from "./ranks";
import { repliesTo } from "./replies";

/** Builds a panel that follows `feed` until `signal` aborts. */
export function createPanel(feed: Feed, preferences: Preferences, signal: AbortSignal) {
  const { send } = feed;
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
  const contact = new ContactNote();
  const recovery = element("div", { class: "nbc-note nbc-recovery", role: "status" });
  const alert = element("div", { class: "nbc-note nbc-alert", role: "alert" });
  const board = new Board(send, preferences, signal);
  const settings = appearanceSettings(preferences, () => board.draw());
  const split = new TimeSplit();
  const footer = element("div", { class: "nbc-footer" }, settings, split.node);
  const forks = new Forks(send, preferences, board);
  const gallery = new Gallery(send, preferences.media, signal);
  const ranks = new RankTable(toggleOutput);
  const output = new Output(send, preferences);
  const root = element(
    "section",
    // Without this, JupyterLab would take keys pressed in the panel as notebook commands.
    { class: "nbc nbc-panel", "data-lm-suppress-shortcuts": "true" },
    element(
      "header",
      {},
      element("div", { class: "nbc-title" }, name, state, summary, outputLink, forks.link),
      controls.node,
    ),
    ...[bar.node, contact.node, recovery, alert, board.node, footer],
    ...[forks.node, gallery.node, ranks.node, output.node],
  );

  function showStatus(): void {
    const status = feed.snapshot?.status as Status;
    const shown = shownState(feed, status.state, status.closed);
    const ended = hasEnded(shown) || shown === "unknown";
    const hasCharts = feed.curves.charts.length > 0;
    if (
      preferences.outputRank &&
      !status.ranks.some(({ rank }) => rank === preferences.outputRank)
    ) {
      preferences.outputRank = null;
    }
    const quiet = !status.progress && !hasCharts && !status.media;
    root.ariaLabel = `Run ${status.name}`;
    root.dataset.state = shown;
    root.classList.toggle("nbc-quiet", quiet);
    setText(name, status.name);
    setText(state, shown);
    setText(summary, progressText(status, ended) || rankCount(status));
    setText(alert, status.refusal || (quiet ? "" : status.failure));
    outputLink.hidden = !quiet || status.ranks.length === 0;
    outputLink.ariaExpanded = String(preferences.outputRank !== null);
    // Before training begins there is nothing to pause or set, but a run can leave the line.
    controls.node.hidden = ended || !(status.progress ?? status.queued);
    root.classList.toggle("nbc-only-stop", !status.progress);
    setText(recovery, status.recovery || (status.prompt ?? ""));
    recovery.hidden = ended || !recovery.textContent;
    contact.update(feed, shown, status);
    alert.hidden = !alert.textContent;
    bar.node.hidden = !status.progress && !hasCharts;
    settings.hidden = !hasCharts;
    ranks.node.hidden = status.ranks.length === 0 || (quiet && preferences.outputRank === null);
    controls.update(status);
    bar.update(status);
    const measured = status.progress?.split;
    split.update(status.step_time ?? measured, status.advice, measured?.knows_network);
    footer.hidden = settings.hidden && split.node.hidden;
    ranks.update(status, preferences.outputRank);
    output.update(status.output_count, feed.contact !== "gone");
    gallery.update(status.media ?? null, feed.contact !== "gone");
    forks.update(status.family ?? null, feed.contact === "live");
    board.setMarks(status.marks);
  }

  function showCurves(): void {
    board.setCurves(feed.curves);
    showStatus();
  }

  const reply = repliesTo(board, output, gallery, forks);
  feed.listen({ status: showStatus, curves: showCurves, reply }, signal);
  showCurves();
  return root;
}

function rankCount({ ranks }: Status): string {
  return ranks.length ? plural(ranks.length, "rank") : "";
}
