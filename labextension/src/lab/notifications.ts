import { Notification } from "@jupyterlab/apputils";
import { formatDuration, plural } from "../format";
import { hasEnded } from "../panel/protocol";
import type { Link } from "./link";
import type { Run, Said, State } from "./protocol";

/** A quicker cell that trains nothing is not worth a notification. */
const NOTABLE_SECONDS = 10;
const SHOWN_MILLISECONDS = 6000;

export function notifyOfEndedRuns({ state, context }: Link, before: State): void {
  const known = new Set(before.runs.filter((run) => hasEnded(run.state)).map((run) => run.id));
  for (const run of state.runs) {
    if (!hasEnded(run.state) || known.has(run.id) || run.is_trial) continue;
    const subject = `${run.name} in ${context.sessionContext.name}`;
    if (run.state === "detached") {
      Notification.warning(`${subject} is detached. ${run.failure}`, {
        autoClose: 2 * SHOWN_MILLISECONDS,
      });
    } else if (run.state === "failed") {
      Notification.error(`${subject} failed. ${run.failure}`, {
        autoClose: 2 * SHOWN_MILLISECONDS,
      });
    } else if (run.progress || (run.seconds ?? 0) >= NOTABLE_SECONDS) {
      Notification.success(`${subject} ${run.state} after ${extent(run)}.`, {
        autoClose: SHOWN_MILLISECONDS,
      });
    }
  }
}

export function notify({ text, is_error }: Said): void {
  Notification[is_error ? "error" : "info"](text, { autoClose: SHOWN_MILLISECONDS });
}

function extent({ progress, seconds }: Run): string {
  const time = formatDuration(seconds ?? 0);
  return progress?.completed_epochs
    ? `${plural(progress.completed_epochs, "epoch")} (${time})`
    : time;
}
