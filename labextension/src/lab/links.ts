import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Signal } from "@lumino/signaling";
import { Link } from "./link";
import { notify, notifyOfEndedRuns } from "./notifications";
import { drawPanels } from "./panels";
import { restoreOutputs } from "./restore";

/** A link for every open notebook, and the current notebook's. */
export class Links {
  /** Another notebook is current, or the current one's state has changed. */
  readonly changed = new Signal<this, void>(this);
  private readonly links = new WeakMap<NotebookPanel["context"], Link>();

  constructor(private readonly notebooks: INotebookTracker) {
    notebooks.forEach((notebook) => void this.of(notebook));
    notebooks.widgetAdded.connect((_, notebook) => void this.of(notebook));
    notebooks.currentChanged.connect(() => this.changed.emit());
  }

  get current(): Link | null {
    const notebook = this.notebooks.currentWidget;
    return notebook && !notebook.isDisposed ? this.of(notebook) : null;
  }

  /** Several views of a notebook share its context, and so its link. */
  of({ context }: NotebookPanel): Link {
    const known = this.links.get(context);
    if (known) return known;
    const link = new Link(context);
    this.links.set(context, link);
    link.changed.connect((_, before) => {
      if (before) notifyOfEndedRuns(link, before);
      if (link === this.current) this.changed.emit();
    });
    link.said.connect((_, said) => notify(said));
    drawPanels(link);
    restoreOutputs(link);
    return link;
  }
}
