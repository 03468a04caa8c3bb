/**
 * An ended run's output is plain HTML, a picture inside <nbcluster-panel>, so that it shows with
 * no kernel. For as long as the run's widget lives, the interactive panel covers that picture.
 */

const TAG = "nbcluster-panel";
const MOVED = "nbcluster-panel-moved";

export function revive(
  panelId: string,
  createPanel: (signal: AbortSignal) => HTMLElement,
  signal: AbortSignal,
): void {
  const mounted = new Map<Element, AbortController>();

  function sync(): void {
    for (const [host, view] of mounted) {
      if (host.isConnected && !signal.aborted) continue;
      view.abort();
      mounted.delete(host);
    }
    if (signal.aborted) return;
    for (const host of document.querySelectorAll(`${TAG}[data-panel="${panelId}"]`)) {
      if (mounted.has(host)) continue;
      const view = new AbortController();
      mounted.set(host, view);
      const panel = host.appendChild(createPanel(view.signal));
      view.signal.addEventListener("abort", () => panel.remove());
    }
  }

  defineElement();
  document.addEventListener(MOVED, sync, { signal });
  signal.addEventListener("abort", sync);
  sync();
}

/** Each widget loads its own copy of this module, so they share the element through an event. */
function defineElement(): void {
  if (customElements.get(TAG)) return;
  const announce = () => queueMicrotask(() => document.dispatchEvent(new Event(MOVED)));
  customElements.define(
    TAG,
    class extends HTMLElement {
      connectedCallback() {
        announce();
      }
      disconnectedCallback() {
        announce();
      }
    },
  );
}
