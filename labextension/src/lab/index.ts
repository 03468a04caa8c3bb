/** The plugin for JupyterLab 4 and Notebook 7. */
import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { EditorExtensionRegistry, IEditorExtensionRegistry } from "@jupyterlab/codemirror";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { addCommands } from "./commands";
import { Links } from "./links";
import { magicHighlighting } from "./magic";
import { Sidebar } from "./sidebar";
import { createStatusItem } from "./statusbar";

const plugin: JupyterFrontEndPlugin<void> = {
  // The part after the colon names the file in schema/, which puts the toggle on the cell toolbar.
  id: "nbcluster:plugin",
  description: "A sidebar, a status item and commands for cells that train on a cluster.",
  autoStart: true,
  requires: [INotebookTracker, IEditorExtensionRegistry],
  optional: [ICommandPalette, IStatusBar],
  activate(
    app,
    notebooks: INotebookTracker,
    editors: IEditorExtensionRegistry,
    palette: ICommandPalette | null,
    statusBar: IStatusBar | null,
  ) {
    const links = new Links(notebooks);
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

export default plugin;
