/** The plugin for JupyterLab 4 and Notebook 7. */
import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { EditorExtensionRegistry, IEditorExtensionRegistry } from "@jupyterlab/codemirror";
import { INotebookTracker, NotebookActions } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { IStatusBar } from "@jupyterlab/statusbar";
import { EXTENSION_MARK, LIVE_MIME, PROTOCOL } from "../panel/protocol";
import { addOutputButtons } from "./buttons";
import { addCommands } from "./commands";
import { Links } from "./links";
import { magicHighlighting, needsLoading } from "./magic";
import { Sidebar } from "./sidebar";
import { createStatusItem } from "./statusbar";

const plugin: JupyterFrontEndPlugin<void> = {
  // The part after the colon names the file in schema/, which puts the toggle on the cell toolbar.
  id: "nbcluster:plugin",
  description: "A sidebar, a status item and commands for cells that train on a cluster.",
  autoStart: true,
  requires: [INotebookTracker, IEditorExtensionRegistry, IRenderMimeRegistry],
  optional: [ICommandPalette, IStatusBar],
  activate(
    app,
    notebooks: INotebookTracker,
    editors: IEditorExtensionRegistry,
    renderers: IRenderMimeRegistry,
    palette: ICommandPalette | null,
    statusBar: IStatusBar | null,
  ) {
    const links = new Links(notebooks);
    claimLivePanels(renderers);
    watchExecutions(notebooks, links);
    addOutputButtons(notebooks, links);
    addCommands(app, notebooks, links);
    for (const command of app.commands.listCommands()) {
      if (command.startsWith("nbcluster:")) palette?.addItem({ command, category: "Cluster" });
    }
    app.shell.add(new Sidebar(app.commands, links), "left", { rank: 250 });
    statusBar?.registerStatusItem("nbcluster:status", {
      item: createStatusItem(links, () => void app.commands.execute("nbcluster:show-sidebar")),
      align: "left",
      rank: 10,
    });
    editors.addExtension({
      name: "nbcluster:magic-line",
      factory: ({ inline }) =>
        inline ? EditorExtensionRegistry.createImmutableExtension(magicHighlighting) : null,
    });
  },
};

/** A live panel's output is shown as its HTML, which the panel covers, and not as its widget. */
function claimLivePanels(renderers: IRenderMimeRegistry): void {
  document.body.dataset[EXTENSION_MARK] = String(PROTOCOL);
  const createRenderer = () => renderers.createRenderer("text/html");
  renderers.addFactory({ safe: true, mimeTypes: [LIVE_MIME], createRenderer }, -100);
}

function watchExecutions(notebooks: INotebookTracker, links: Links): void {
  // This comes before the cell's own request is sent.
  NotebookActions.executionScheduled.connect((_, { notebook, cell }) => {
    const panel = notebooks.find(({ content }) => content === notebook);
    if (!panel) return;
    const link = links.of(panel);
    link.ranHere.add(cell.model.id);
    if (needsLoading(cell.model)) void link.load();
  });
}

export default plugin;
