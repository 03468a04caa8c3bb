import { Widget } from "@lumino/widgets";
import { button, element, setText } from "../dom";
import { ProgressBar, progressText } from "../panel/progress";
import { hasEnded } from "../panel/protocol";
import { clusterIcon } from "./icon";
import type { Links } from "./links";
import type { Run, State } from "./protocol";

/** The latest run that has workers, else the first in the queue, else the latest. */
export function runInFocus({ runs }: State): Run | undefined {
  const live = runs.filter((run) => !hasEnded(run.state));
  return live.findLast((run) => run.state !== "queued") ?? live[0] ?? runs.at(-1);
}

export function createStatusItem(links: Links, onClick: () => void): Widget {
  const [name, text] = [element("span", { class: "nbc-status-name" }), element("span")];
  const bar = new ProgressBar();
  const node = button(onClick, "nbc nbc-status-item", clusterIcon.element(), name, text, bar.node);
  node.title = "Show the cluster sidebar";

  function update(): void {
    const state = links.current?.state;
    node.hidden = !state?.cluster;
    if (!state?.cluster) return;
    const run = runInFocus(state);
    node.dataset.state = run?.state ?? "";
    setText(name, (name.title = run?.name ?? ""));
    name.hidden = !run;
    setText(text, run ? ` ${describe(run)}` : "Cluster ready");
    bar.node.hidden = !run?.progress || hasEnded(run.state);
    if (run) bar.update(run);
  }

  links.changed.connect(update);
  update();
  return new Widget({ node: element("div", {}, node) });
}

function describe(run: Run): string {
  if (hasEnded(run.state) || !run.progress) return run.state;
  const state = run.state === "running" ? "" : `${run.state} `;
  return `${state}· ${progressText(run, false, { brief: true })}`;
}
