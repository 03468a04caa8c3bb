import type { Curves, PanelMessage, Reply, Request, Snapshot } from "./protocol";
import { Receipts } from "./receipts";

const ROUND_MILLISECONDS = 1000;
/** Rounds and not the clock, so that a page that wakes from sleep is in no doubt. */
const [ROUNDS_TO_ASK, ROUNDS_TO_DOUBT, ROUNDS_TO_ASK_AGAIN] = [2, 10, 10];
const CLICKS = ["control", "set", "stop", "draw", "fork", "pick", "stop_run"];
const NO_POINTS = new DataView(new ArrayBuffer(0));

/** "silent" may yet be heard from. */
export type Contact = "live" | "silent" | "gone";

export interface Listener {
  status?: () => void;
  curves?: () => void;
  reply?: (reply: Reply, points: DataView) => void;
}

/** What the kernel has said of one panel, and whether that can still be believed. */
export class Feed {
  snapshot: Snapshot | null = null;
  curves: Curves = { charts: [], left_out: 0, points: NO_POINTS };
  contact: Contact = "live";
  readonly receipts = new Receipts(() => this.tell("status"));
  private number = -1;
  private quietRounds = 0;
  /** Since a request that is still unanswered. */
  private askedRounds: number | null = null;
  private rounds: number | undefined;
  private readonly listeners = new Set<Listener>();

  constructor(
    readonly id: string,
    private readonly post: (request: Request & { panel: string }) => void,
  ) {}

  readonly send = (request: Request): void => {
    if (this.contact === "gone") return;
    if (CLICKS.includes(request.type)) this.receipts.expect();
    this.post({ ...request, panel: this.id });
  };

  /** While anyone listens, it makes sure that it is up to date. */
  listen(listener: Listener, signal: AbortSignal): void {
    this.listeners.add(listener);
    if (this.rounds === undefined) {
      this.rounds = window.setInterval(() => this.check(), ROUND_MILLISECONDS);
      if (!this.isWhole()) this.ask();
    }
    signal.addEventListener("abort", () => {
      this.listeners.delete(listener);
      if (this.listeners.size) return;
      window.clearInterval(this.rounds);
      this.rounds = undefined;
    });
  }

  receive(message: PanelMessage, buffers: (ArrayBuffer | ArrayBufferView)[] = []): void {
    if (this.contact === "gone") return;
    const points = buffers[0] ? dataView(buffers[0]) : NO_POINTS;
    this.quietRounds = 0;
    this.contact = "live";
    if (message.type === "taken") {
      this.receipts.settle();
      return;
    }
    if (message.type !== "panel") {
      for (const { reply } of [...this.listeners]) reply?.(message, points);
      return;
    }
    this.snapshot = message;
    if (message.curves)
      [this.curves, this.number] = [{ ...message.curves, points }, message.number];
    if (this.isWhole()) this.askedRounds = null;
    else if (this.listeners.size && this.askedRounds === null) this.ask();
    this.tell(message.curves ? "curves" : "status");
  }

  /** Its kernel has ended, or has forgotten it. */
  lose(): void {
    this.contact = "gone";
    this.receipts.settle();
    this.tell("status");
  }

  private isWhole(): boolean {
    return this.number === this.snapshot?.number;
  }

  private check(): void {
    if (this.contact === "gone" || (this.isWhole() && this.snapshot?.status.closed)) return;
    this.quietRounds++;
    // Requests must not pile up behind a cell that computes.
    const isDue =
      this.askedRounds === null
        ? this.quietRounds >= ROUNDS_TO_ASK
        : ++this.askedRounds >= ROUNDS_TO_ASK_AGAIN;
    if (isDue) this.ask();
    if (this.quietRounds === ROUNDS_TO_DOUBT) {
      this.contact = "silent";
      this.tell("status");
    }
  }

  private ask(): void {
    this.askedRounds = 0;
    this.send({ type: "sync", number: this.number });
  }

  private tell(change: "status" | "curves"): void {
    for (const listener of [...this.listeners]) (listener[change] ?? listener.status)?.();
  }
}

function dataView(buffer: ArrayBuffer | ArrayBufferView): DataView {
  return ArrayBuffer.isView(buffer)
    ? new DataView(buffer.buffer, buffer.byteOffset, buffer.byteLength)
    : new DataView(buffer);
}
