import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Widget } from "@lumino/widgets";
import { element } from "../dom";
import { hasEnded } from "../panel/protocol";
import { Connection } from "./connection";
import { clusterIcon } from "./icon";
import type { Link } from "./link";
import type { Links } from "./links";
import type { Run, Worker } from "./protocol";
import { Section } from "./rows";
import { RunRow } from "./runs";
import { WorkerRow } from "./workers";

export const SIDEBAR_ID = "nbcluster-sidebar";

/** The current notebook's cluster, workers and runs. */
export class Sidebar extends Widget {
  private readonly connection: Connection;
  private readonly workers = new Section<Worker>(
    "Workers",
    (worker) => worker.address,
    () => new WorkerRow(),
  );
  private readonly live: Section<Run>;
  private readonly queue: Section<Run>;
  private readonly detached: Section<Run>;
  private readonly ended: Section<Run>;
  private watched: Link | null = null;

  constructor(
    commands: JupyterFrontEnd["commands"],
    private readonly links: Links,
  ) {
    super();
    this.id = SIDEBAR_ID;
    this.title.icon = clusterIcon;
    this.title.caption = "Cluster";
    this.addClass("nbc");
    this.addClass("nbc-sidebar");

    const createRow = (run: string) =>
      new RunRow(
        (control) => links.current?.send({ ...control, run }),
        (folder) => void commands.execute("nbcluster:open-logs", { folder }),
      );
    const runs = (title: string) => new Section<Run>(title, (run) => run.id, createRow);
    [this.live, this.queue, this.ended] = [runs("Running"), runs("Queue"), runs("Ended")];
    this.detached = runs("Detached");
    this.connection = new Connection(commands, links);
    const parts = [this.connection, this.live, this.queue, this.detached, this.workers, this.ended];
    this.node.append(element("h2", {}, "Cluster"), ...parts.map((part) => part.node));
    links.changed.connect(() => this.refresh());
  }

  protected override onAfterAttach(): void {
    this.refresh();
  }

  protected override onAfterShow(): void {
    this.refresh();
  }

  protected override onAfterHide(): void {
    this.refresh();
  }

  private refresh(): void {
    const link = this.isVisible ? this.links.current : null;
    if (link !== this.watched) this.watched?.showWorkers(false);
    this.watched = link;
    link?.showWorkers(true);
    if (!this.isVisible) return;

    const runs = link?.state.runs ?? [];
    this.connection.update(link);
    this.live.update(runs.filter(({ state }) => state !== "queued" && !hasEnded(state)));
    this.queue.update(runs.filter(({ state }) => state === "queued"));
    this.workers.update(link?.state.workers ?? []);
    const ended = runs.filter(({ state }) => hasEnded(state)).reverse();
    this.detached.update(ended.filter(({ state }) => state === "detached"));
    this.ended.update(ended.filter(({ state }) => state !== "detached"));
  }
}
