/** What is drawn over the lines: labelled marks, and flags for values that have no place. */
import type uPlot from "uplot";
import { height } from "./axes";
import type { Line, Mark } from "./lines";
import { FONT_FAMILY, resolve } from "./theme";

export function drawOverlay(
  plot: uPlot,
  { lines, marks, logScale }: { lines: Line[]; marks: Mark[]; logScale: boolean },
): void {
  plot.ctx.save();
  drawMarks(plot, marks);
  drawFlags(plot, lines, logScale);
  plot.ctx.restore();
}

function place(plot: uPlot, step: number): number | null {
  const x = plot.valToPos(step, "x", true);
  return x >= plot.bbox.left - 1 && x <= plot.bbox.left + plot.bbox.width + 1 ? x : null;
}

function drawMarks(plot: uPlot, marks: Mark[]): void {
  const { ctx, bbox } = plot;
  const pixel = devicePixelRatio;
  ctx.strokeStyle = ctx.fillStyle = resolve(plot.root, "--nbc-muted");
  ctx.lineWidth = pixel;
  ctx.setLineDash([3 * pixel, 3 * pixel]);
  ctx.font = `${10 * pixel}px ${FONT_FAMILY}`;
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  // Settings get the room before pauses, and then the newest; hovering shows the others.
  const isPause = (mark: Mark) => Number(mark.label === "paused");
  const taken: [number, number][] = [];
  for (const mark of marks.toReversed().sort((a, b) => isPause(a) - isPause(b))) {
    const x = place(plot, mark.step);
    if (x === null) continue;
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    const width = ctx.measureText(mark.label).width;
    const left = Math.max(0, Math.min(x - width / 2, ctx.canvas.width - width - 4 * pixel));
    if (taken.some(([from, to]) => left < to && left + width > from)) continue;
    ctx.fillText(mark.label, left, bbox.top - 2 * pixel);
    taken.push([left - 6 * pixel, left + width + 6 * pixel]);
  }
}

function drawFlags(plot: uPlot, lines: Line[], logScale: boolean): void {
  const { ctx, bbox } = plot;
  const size = 4 * devicePixelRatio;
  ctx.fillStyle = resolve(plot.root, "--nbc-bad");
  ctx.beginPath();
  for (const { step, value } of lines.flatMap((line) => line.points)) {
    const x = height(value, logScale) === null ? place(plot, step) : null;
    if (x === null) continue;
    const [tip, toBase] = value <= 0 ? [bbox.top + bbox.height, -size] : [bbox.top, size];
    ctx.moveTo(x, tip);
    ctx.lineTo(x - size, tip + 1.7 * toBase);
    ctx.lineTo(x + size, tip + 1.7 * toBase);
  }
  ctx.fill();
}
