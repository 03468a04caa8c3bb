import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, Notification, showDialog } from "@jupyterlab/apputils";
import { PageConfig, PathExt, URLExt } from "@jupyterlab/coreutils";
import type { INotebookTracker } from "@jupyterlab/notebook";
import { plural } from "../format";
import { type Action, hasEnded } from "../panel/protocol";
import { clusterIcon } from "./icon";
import type { Links } from "./links";
import { hasMagic, setMagic } from "./magic";
import { SIDEBAR_ID } from "./sidebar";
import { runInFocus } from "./statusbar";

const GO_TO_PATH = "filebrowser:go-to-path";
const NO_BOKEH =
  "The dashboard needs bokeh. Run pip install 'nbcluster[dashboard]' where the scheduler " +
  "runs, and restart that.";
const CONTROL_LABELS: Record<Action, string> = {
  pause: "Pause Cluster Run",
  resume: "Resume Cluster Run",
  step: "Step Cluster Run by One Epoch",
  stop: "Stop Cluster Run",
};

export function addCommands(app: JupyterFrontEnd, notebooks: INotebookTracker, links: Links): void {
  const { commands, shell } = app;
  const cluster = () => links.current?.state.cluster;

  commands.addCommand("nbcluster:show-sidebar", {
    label: "Show Cluster Sidebar",
    execute: () => shell.activateById(SIDEBAR_ID),
  });
  commands.addCommand("nbcluster:connect", {
    label: "Connect to Cluster",
    isEnabled: () => Boolean(links.current?.hasKernel) && !cluster(),
    execute: () => {
      // Its progress and any error show there.
      shell.activateById(SIDEBAR_ID);
      return links.current?.connect();
    },
  });
  commands.addCommand("nbcluster:disconnect", {
    label: "Disconnect from Cluster",
    isEnabled: () => Boolean(cluster()),
    execute: async () => {
      const link = links.current;
      const live = link?.state.runs.filter((run) => !hasEnded(run.state) && !run.elsewhere).length;
      if (!live || (await confirmLeaving(live, cluster()?.is_ours ?? true)))
        link?.send({ type: "disconnect" });
    },
  });
  commands.addCommand("nbcluster:open-dashboard", {
    label: "Open Cluster's Dask Dashboard",
    isEnabled: () => /^https?:|^\//.test(cluster()?.dashboard ?? ""),
    execute: () => {
      if (cluster()?.has_bokeh === false) Notification.warning(NO_BOKEH, { autoClose: 20_000 });
      else window.open(cluster()?.dashboard, "_blank", "noopener");
    },
  });
  commands.addCommand("nbcluster:open-logs", {
    label: "Open Cluster Log Folder",
    isEnabled: () => Boolean(cluster()?.logs),
    execute: ({ folder }) => {
      const relative = typeof folder === "string" ? folder : cluster()?.logs;
      const notebook = links.current?.context.path;
      if (relative && notebook) openFolder(app, PathExt.dirname(notebook), relative);
    },
  });

  for (const [action, label] of Object.entries(CONTROL_LABELS) as [Action, string][]) {
    const target = () => {
      const run = links.current && runInFocus(links.current.state);
      // Resume also applies to a run that is training, since it ends --step.
      const isMoot = run?.state === "paused" && action === "pause";
      return run && !hasEnded(run.state) && !isMoot ? run : null;
    };
    commands.addCommand(`nbcluster:${action}`, {
      label,
      isEnabled: () => Boolean(target()),
      execute: () => {
        const run = target();
        if (run) links.current?.send({ type: "control", action, run: run.id });
      },
    });
  }
  addToggle(app, notebooks);
}

function addToggle({ commands }: JupyterFrontEnd, notebooks: INotebookTracker): void {
  const id = "nbcluster:toggle-cell";
  const isCode = () => notebooks.activeCell?.model.type === "code";
  const isOn = () => notebooks.activeCell !== null && hasMagic(notebooks.activeCell.model);
  commands.addCommand(id, {
    label: "Run Cell on Cluster (%%cluster)",
    caption: "Run this cell on the cluster (%%cluster)",
    icon: ({ toolbar }) => (toolbar ? clusterIcon : undefined),
    isVisible: isCode,
    isEnabled: isCode,
    isToggled: isOn,
    execute: () => {
      const notebook = notebooks.currentWidget?.content;
      const wanted = !isOn();
      for (const cell of notebook?.widgets ?? []) {
        const editable = cell.model.type === "code" && !cell.readOnly;
        if (editable && notebook?.isSelectedOrActive(cell)) setMagic(cell.model, wanted);
      }
    },
  });

  let wasOn = false;
  const refresh = () => {
    if (wasOn !== isOn()) commands.notifyCommandChanged(id);
    wasOn = isOn();
  };
  notebooks.activeCellChanged.connect((_, cell) => {
    // Connecting the same slot twice has no effect.
    cell?.model.contentChanged.connect(refresh);
    wasOn = isOn();
    commands.notifyCommandChanged(id);
  });
}

async function confirmLeaving(runs: number, endsThem: boolean): Promise<boolean> {
  const { button } = await showDialog({
    title: "Disconnect from the cluster?",
    body: endsThem
      ? `This ends ${plural(runs, "run")} in progress, and nothing comes back.`
      : `${plural(runs, "run")} in progress will go on there. Nothing comes back until you attach.`,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Disconnect" })],
  });
  return button.accept;
}

function openFolder({ commands }: JupyterFrontEnd, notebookFolder: string, relative: string): void {
  const path = PathExt.join(notebookFolder, relative);
  if (path === ".." || path.startsWith("../")) {
    Notification.info(`The logs are outside Jupyter's folder, in ${relative}`, {
      autoClose: 10_000,
    });
  } else if (commands.hasCommand(GO_TO_PATH)) {
    void commands.execute(GO_TO_PATH, { path });
  } else {
    // Notebook 7 has its file browser on another page.
    const url = URLExt.join(PageConfig.getBaseUrl(), "tree", URLExt.encodeParts(path));
    window.open(url, "_blank", "noopener");
  }
}
