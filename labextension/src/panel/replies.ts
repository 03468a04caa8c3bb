import type { Board } from "./board";
import type { Forks } from "./forks/forks";
import type { Gallery } from "./media/gallery";
import type { Output } from "./output";
import type { Reply } from "./protocol";

/** Hands each of the kernel's replies to the part that asked for it. */
export function repliesTo(board: Board, output: Output, gallery?: Gallery, forks?: Forks) {
  return (reply: Reply, points: DataView): void => {
    if (reply.type === "logs") output.receive(reply.rank, reply.text);
    else if (reply.type === "media") gallery?.receive(reply, points);
    else if (reply.type === "in_force") forks?.receive(reply);
    else board.setDetail(reply.window, reply.charts, points);
  };
}
