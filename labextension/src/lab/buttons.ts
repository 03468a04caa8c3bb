/** Buttons in plain HTML output, which the kernel marks with elements of our own. */
import { Dialog, showDialog } from "@jupyterlab/apputils";
import { type INotebookTracker, NotebookActions } from "@jupyterlab/notebook";
import { button } from "../dom";
import type { Links } from "./links";

export function addOutputButtons(notebooks: INotebookTracker, links: Links): void {
  define("nbcluster-attach", (host) => {
    const cell = () => host.querySelector("pre")?.textContent ?? "";
    const node = button(() => void attach(host, cell()), "nbc-button", "Attach");
    node.title = "Run these lines in a new cell";
    return node;
  });
  define("nbcluster-stop", (host) => {
    const node = button(() => void stop(host), "nbc-link nbc-bad", "Stop");
    node.ariaLabel = `Stop ${host.dataset.label ?? ""}`;
    return node;
  });

  async function attach(host: HTMLElement, source: string): Promise<void> {
    const panel = notebooks.find(({ node }) => node.contains(host)) ?? notebooks.currentWidget;
    if (!panel) return;
    const { content, sessionContext } = panel;
    const at = content.widgets.findIndex(({ node }) => node.contains(host));
    if (at >= 0) content.activeCellIndex = at;
    NotebookActions.insertBelow(content);
    NotebookActions.changeCellType(content, "code");
    const cell = content.activeCell;
    if (!cell) return;
    cell.model.sharedModel.setSource(source);
    if (sessionContext.hasNoKernel) {
      await sessionContext.changeKernel({ name: panel.model?.defaultKernelName });
    }
    await NotebookActions.runCells(content, [cell], sessionContext);
  }

  async function stop(host: HTMLElement): Promise<void> {
    const { run = "", label = "", sweep } = host.dataset;
    const link = links.current;
    const { button } = await showDialog({
      title: `Stop ${label}?`,
      body: "Its training ends, and what it has so far goes to its own notebook.",
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Stop" })],
    });
    if (button.accept) await link?.stopAny(run, sweep !== undefined);
  }
}

function define(tag: string, createButton: (host: HTMLElement) => HTMLElement): void {
  customElements.define(
    tag,
    class extends HTMLElement {
      connectedCallback() {
        this.classList.add("nbc");
        if (!this.querySelector("button")) this.append(createButton(this));
      }
    },
  );
}
