import { createComparison } from "./comparison";
import type { Feed } from "./feed";
import { Focus } from "./focus";
import { forEachHost } from "./hosts";
import { Preferences } from "./preferences";
import { createSweep } from "./sweep";
import { createPanel } from "./view";

const VIEWS = { run: createPanel, sweep: createSweep, comparison: createComparison };

/** Draws `feed` over its outputs, until `signal` aborts. Returns the same for one more host. */
export function cover(feed: Feed, signal: AbortSignal) {
  const preferences = new Preferences();
  const focus = new Focus();

  function mount(host: Element, hosted: AbortSignal): void {
    let view: AbortController | null = null;
    const update = () => {
      const { snapshot, contact } = feed;
      // An ended panel's picture is better than charts that can no longer be zoomed.
      if (contact === "gone" && snapshot?.status.closed) return view?.abort();
      if (!snapshot || view || host.querySelector(":scope > .nbc-panel")) return;
      view = new AbortController();
      const panel = host.appendChild(VIEWS[snapshot.kind](feed, preferences, view.signal));
      focus.follow(panel);
      view.signal.addEventListener("abort", () => panel.remove());
    };
    feed.listen({ status: update }, hosted);
    hosted.addEventListener("abort", () => view?.abort());
    update();
  }

  forEachHost(feed.id, mount, signal);
  return mount;
}
