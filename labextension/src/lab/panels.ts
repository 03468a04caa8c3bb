/** The extension draws a notebook's panels itself, so that none depends on widgets being restored. */
import { cover } from "../panel/cover";
import { Feed } from "../panel/feed";
import type { Link } from "./link";

export function drawPanels(link: Link): void {
  const feeds = new Map<string, { feed: Feed; life: AbortController; wasListed: boolean }>();

  function entryOf(id: string) {
    let entry = feeds.get(id);
    if (!entry) {
      const feed = new Feed(id, (request) => link.send(request));
      feeds.set(id, (entry = { feed, life: new AbortController(), wasListed: false }));
      cover(feed, entry.life.signal);
    }
    return entry;
  }

  /** A panel that was live stays, to show how far the run had come. */
  function drop(id: string, isStillShown: boolean): void {
    const { feed, life } = entryOf(id);
    feed.lose();
    if (isStillShown && !feed.snapshot?.status.closed) {
      link.context.disposed.connect(() => life.abort());
    } else life.abort();
    feeds.delete(id);
  }

  link.panelSpoke.connect((_, { message, buffers }) => {
    entryOf(message.panel).feed.receive(message, buffers);
  });
  link.changed.connect(() => {
    for (const id of link.state.panels) entryOf(id).wasListed = true;
    for (const [id, { wasListed }] of feeds) {
      if (wasListed && link.isHeard && !link.state.panels.includes(id)) drop(id, false);
    }
  });
  link.kernelLost.connect(() => feeds.forEach((_, id) => drop(id, true)));
  link.context.disposed.connect(() => feeds.forEach((_, id) => drop(id, false)));
}
