/** Choosing a step of a chart, with a click or with Enter. */
import type uPlot from "uplot";
import { height } from "./axes";
import type { Line, Span } from "./lines";

/** In a zoomed chart, a click may be the first of the two that reset it. */
const DOUBLE_CLICK_MILLISECONDS = 300;

export interface Picking {
  /** The verb for what a pick does. */
  action: string;
  isOffered: () => boolean;
  onPick: (step: number, line: Line | undefined) => void;
}

interface Drawn {
  plot: uPlot | null;
  scene: { lines: Line[]; logScale: boolean; zoom: Span | null };
}

export function listenForPicks(area: HTMLElement, pick: Picking, drawn: () => Drawn): void {
  let timer: number | undefined;

  /** `top` is null from the keyboard. */
  function choose(left: number, top: number | null, delay: number): void {
    const { plot, scene } = drawn();
    const steps = plot?.data[0] ?? [];
    const step = left < 0 ? steps[steps.length - 1] : steps[plot?.posToIdx(left) ?? 0];
    if (!plot || step === undefined || !pick.isOffered()) return;
    const line = nearestLine(scene.lines, step, (value) => {
      const placed = height(value, scene.logScale);
      // A value that has no place is flagged at the top.
      return top === null ? 0 : Math.abs((placed === null ? 0 : plot.valToPos(placed, "y")) - top);
    });
    if (delay) timer = window.setTimeout(() => pick.onPick(step, line), delay);
    else pick.onPick(step, line);
  }

  // uPlot stops the click that ends a drag.
  area.addEventListener("click", ({ target, detail, clientX, clientY }) => {
    const { plot, scene } = drawn();
    window.clearTimeout(timer);
    if (!plot?.over.contains(target as Node) || (scene.zoom && detail > 1)) return;
    const { left, top } = plot.over.getBoundingClientRect();
    choose(Math.max(clientX - left, 0), clientY - top, scene.zoom ? DOUBLE_CLICK_MILLISECONDS : 0);
  });
  area.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    choose(drawn().plot?.cursor.left ?? -1, null, 0);
  });
}

/** Of the lines that have a point at `step`. Among equals, the first. */
export function nearestLine(lines: Line[], step: number, distance: (value: number) => number) {
  const found = lines.flatMap((line) => {
    const point = line.points.find((each) => each.step === step);
    return point ? [{ line, away: distance(point.value) }] : [];
  });
  return found.sort((a, b) => a.away - b.away)[0]?.line;
}
