import { element, setText } from "../dom";
import { formatCompact, formatCount, formatDuration, plural } from "../format";
import type { Progress, Standing, StepTime } from "./protocol";

/** Where the run stands, in words. `brief` leaves out the step and the speed. */
export function progressText(
  { progress, state, queued }: Standing,
  ended: boolean,
  { brief = false } = {},
): string {
  if (queued && !ended) return `place ${queued.place} of ${queued.waiting} in line`;
  if (!progress) return "";
  const { epoch, epochs, step, steps, samples_per_second, seconds_left } = progress;
  const outOf = (count: number, total: number | null) =>
    formatCount(count) + (total === null ? "" : `/${formatCount(total)}`);
  const parts = [];
  if (ended) {
    if (progress.completed_epochs) parts.push(plural(progress.completed_epochs, "epoch"));
  } else if (step === 0 && epoch > 0 && (state === "paused" || epoch === epochs)) {
    parts.push(`epoch ${outOf(epoch, epochs)} done`);
  } else {
    parts.push(`epoch ${outOf(Math.min(epoch + 1, epochs ?? Infinity), epochs)}`);
    if ((step || steps) && !brief) parts.push(`step ${outOf(step, steps)}`);
  }
  if (progress.global_batch && !brief)
    parts.push(`global batch ${formatCount(progress.global_batch)}`);
  // Nothing moves, so there is no speed and no time left.
  if (!ended && (state === "recovering" || state === "paused")) return parts.join(" · ");
  if (samples_per_second && !brief) parts.push(`${formatCompact(samples_per_second)} samples/s`);
  if (seconds_left !== null && !ended) parts.push(`${formatDuration(seconds_left)} left`);
  return parts.join(" · ");
}

export class ProgressBar {
  private readonly fill = element("div");
  readonly node = element(
    "div",
    { class: "nbc-bar", role: "progressbar", "aria-label": "Training progress" },
    this.fill,
  );

  update({ progress, state }: Standing): void {
    const done = state === "finished" ? 1 : fraction(progress);
    this.fill.style.width = `${100 * (done ?? 0)}%`;
    this.node.ariaValueNow = done === null ? null : String(Math.round(100 * done));
  }
}

function fraction(progress: Progress | null): number | null {
  if (!progress?.epochs) return null;
  const withinEpoch = progress.steps ? progress.step / progress.steps : 0;
  return Math.min((progress.epoch + withinEpoch) / progress.epochs, 1);
}

const PARTS = ["compute", "input", "network", "slow_rank"] as const;

/** How the training steps' time divides, and what to try. */
export class TimeSplit {
  private readonly parts = PARTS.map((name) => ({
    name,
    share: element("span", { "data-part": name }),
    label: element("span", { class: "nbc-entry", "data-part": name }),
  }));
  private readonly advice = element("span", { class: "nbc-advice" });
  readonly node = element(
    "div",
    { class: "nbc-split", title: "Where rank 0's training steps spend their time" },
    element("span", { class: "nbc-shares" }, ...this.parts.map((part) => part.share)),
    ...this.parts.map((part) => part.label),
    this.advice,
  );

  update(split: StepTime | null | undefined, advice = "", knowsNetwork = true): void {
    const total = PARTS.reduce((sum, name) => sum + (split?.[name] ?? 0), 0);
    this.node.hidden = !total;
    if (!split || !total) return;
    for (const { name, share, label } of this.parts) {
      const percent = (100 * (split[name] ?? 0)) / total;
      share.style.width = `${percent}%`;
      label.hidden = (name === "slow_rank" && percent < 5) || (name === "network" && !knowsNetwork);
      const title = name === "compute" && !knowsNetwork ? "compute and network" : name;
      setText(label, `${title.replace("_", " ")} ${Math.round(percent)}%`);
    }
    setText(this.advice, advice);
  }
}
