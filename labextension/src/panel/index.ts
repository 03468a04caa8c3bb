/** The panel's code for a front end without the extension. loader.ts loads it once for a page. */
import { cover } from "./cover";
import { Feed } from "./feed";
import type { PanelMessage } from "./protocol";

/** The widget that holds this code, and carries the messages of all its kernel's panels. */
export interface Carrier {
  get(name: "code" | "css"): string;
  on(event: string, handler: (message: PanelMessage, buffers?: DataView[]) => void): void;
  send(content: object, callbacks: object): void;
}

/** Returns a function that follows one panel until its signal aborts. */
export function connect(carrier: Carrier) {
  const feeds = new Map<string, Feed>();
  const loseAll = () => feeds.forEach((feed) => feed.lose());
  carrier.on("msg:custom", (message, buffers) =>
    feeds.get(message.panel)?.receive(message, buffers),
  );
  carrier.on("comm:close", loseAll);
  carrier.on("destroy", loseAll);
  document.head.appendChild(document.createElement("style")).textContent = carrier.get("css");

  return (panel: string, signal: AbortSignal) => {
    const feed = new Feed(panel, (request) => carrier.send(request, {}));
    feeds.set(panel, feed);
    signal.addEventListener("abort", () => feeds.delete(panel));
    return cover(feed, signal);
  };
}
