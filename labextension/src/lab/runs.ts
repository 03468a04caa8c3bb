import { button, element, setText } from "../dom";
import { formatDuration, plural } from "../format";
import { attachOffer } from "../panel/contact";
import { Controls } from "../panel/controls";
import { ProgressBar, progressText } from "../panel/progress";
import { type Control, hasEnded } from "../panel/protocol";
import type { Run } from "./protocol";
import type { Row } from "./rows";

export class RunRow implements Row<Run> {
  readonly node: HTMLElement;
  private readonly name = element("span", { class: "nbc-name" });
  private readonly state = element("span", { class: "nbc-state" });
  private readonly summary = element("span", { class: "nbc-muted" });
  private readonly bar = new ProgressBar();
  private readonly alert = element("div", { class: "nbc-note nbc-alert", role: "alert" });
  private readonly note = element("div", { class: "nbc-note", role: "status" });
  private readonly elsewhere = element("div", { class: "nbc-muted" });
  private offer: HTMLElement | null = null;
  private readonly controls: Controls;
  private readonly logs: HTMLElement;
  private folder = "";

  constructor(steer: (control: Control) => void, openFolder: (folder: string) => void) {
    this.controls = new Controls(steer);
    this.logs = button(() => openFolder(this.folder), "nbc-link", "Logs");
    this.node = element(
      "li",
      { class: "nbc-run" },
      element("div", { class: "nbc-heading" }, this.name, this.state),
      element("div", { class: "nbc-heading" }, this.summary, this.logs),
      ...[this.elsewhere, this.bar.node, this.controls.node, this.note, this.alert],
    );
  }

  update(run: Run): void {
    const ended = hasEnded(run.state);
    const progress = progressText(run, ended, { brief: true }) || plural(run.workers, "worker");
    this.node.dataset.state = run.state;
    // Before training begins there is nothing to pause or set, but a run can be called off.
    this.node.classList.toggle("nbc-only-stop", !run.progress);
    setText(this.name, (this.name.title = run.name));
    setText(this.state, run.state);
    setText(this.summary, ended ? `${progress} · ${formatDuration(run.seconds ?? 0)}` : progress);
    const isDetached = run.state === "detached";
    setText(this.alert, run.refusal || (isDetached ? "" : run.failure));
    setText(this.note, isDetached ? run.failure : run.recovery);
    setText(this.elsewhere, run.elsewhere);
    for (const node of [this.note, this.elsewhere]) node.hidden = !node.textContent;
    if (run.rejoin) this.offer ??= this.node.appendChild(attachOffer(run.rejoin));
    if (this.offer) this.offer.hidden = !run.rejoin;
    this.folder = run.logs ?? "";
    this.logs.ariaLabel = `Logs of ${run.name}`;
    this.logs.hidden = !run.logs;
    this.alert.hidden = !this.alert.textContent;
    this.bar.node.hidden = ended || !run.progress;
    this.controls.node.hidden = ended;
    this.bar.update(run);
    this.controls.update(run);
  }
}
