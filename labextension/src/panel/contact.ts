import { element, setText } from "../dom";
import type { Feed } from "./feed";
import { type Common, hasEnded } from "./protocol";
import { CLICK_WAITS } from "./receipts";

/** The state to show. Without its kernel, a panel knows it only if the run had ended. */
export function shownState({ contact }: Feed, state: string, closed: boolean): string {
  if (hasEnded(state)) return state;
  if (closed) return "detached";
  return contact === "live" ? state : "unknown";
}

/** The cell that rejoins a run. The JupyterLab extension adds a button that runs it. */
export function attachOffer(cell: string): HTMLElement {
  const node = document.createElement("nbcluster-attach");
  node.append(element("pre", {}, cell));
  return node;
}

/** Says that a click waits, or that the panel no longer knows its run, and the way back. */
export class ContactNote {
  private readonly text = element("div");
  readonly node = element("div", { class: "nbc-note nbc-contact", role: "status" }, this.text);
  private offer: HTMLElement | null = null;

  update(feed: Feed, state: string, { rejoin }: Common): void {
    const isLost = state === "unknown" || state === "detached";
    const waits = feed.receipts.isOverdue ? CLICK_WAITS : "";
    setText(this.text, isLost ? explain(feed, state, rejoin) : waits);
    this.node.hidden = !this.text.textContent;
    if (isLost && rejoin) this.offer ??= this.node.appendChild(attachOffer(rejoin));
    if (this.offer) this.offer.hidden = !isLost;
  }
}

function explain({ contact, receipts }: Feed, state: string, rejoin: string): string {
  const offer = rejoin && " If the run has gone on, this rejoins it:";
  if (state === "detached") return `This notebook no longer follows the run.${offer}`;
  if (contact === "silent") {
    const click = receipts.isOverdue ? " Your click has not been taken." : "";
    return `The kernel does not answer: it is busy, or has ended.${click}${offer}`;
  }
  return `This panel has lost its kernel.${offer || " The workers that it had started end with it."}`;
}
