/**
 * A panel's output is plain HTML inside <nbcluster-panel>, which is true with no kernel: a picture,
 * or the way back to a run. For as long as the kernel answers, the panel covers it.
 */

const TAG = "nbcluster-panel";
const MOVED = "nbcluster-panel-moved";

/** Until `signal` aborts, calls `mount` for each of a panel's hosts that enters the page. */
export function forEachHost(
  panelId: string,
  mount: (host: Element, signal: AbortSignal) => void,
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
    for (const host of document.querySelectorAll<HTMLElement>(TAG)) {
      if (host.dataset.panel !== panelId || mounted.has(host)) continue;
      const view = new AbortController();
      mounted.set(host, view);
      mount(host, view.signal);
    }
  }

  defineElement();
  document.addEventListener(MOVED, sync, { signal });
  signal.addEventListener("abort", sync);
  sync();
}

/** A page may hold several copies of this module, so they share the element through an event. */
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
