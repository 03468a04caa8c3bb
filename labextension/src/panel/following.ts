import type { Board } from "./board";
import type { Output } from "./output";
import type { Model, Reply } from "./protocol";

/** Until `signal` aborts: calls `changes` as the model changes, and hands on the kernel's replies. */
export function follow(
  model: Model,
  signal: AbortSignal,
  { board, output }: { board: Board; output: Output },
  changes: Record<string, () => void>,
): void {
  function receive(reply: Reply, [points]: DataView[]): void {
    if (reply.type === "logs") output.receive(reply.rank, reply.text);
    else if (points) board.setDetail(reply.window, reply.charts, points);
  }

  for (const [event, handler] of Object.entries({ ...changes, "msg:custom": receive })) {
    model.on(event, handler);
    signal.addEventListener("abort", () => model.off(event, handler));
  }
}
