/** What a chart draws, and the arithmetic on it. Nothing here knows about runs. */

export interface Point {
  step: number;
  value: number;
  /** In a thinned line: the mean around this point, and how many points it stands for. */
  mean: number;
  count: number;
}

export interface Line {
  name: string;
  /** Its place in the palette. */
  color: number;
  dashed?: boolean;
  /** What it belongs to, where several lines share an owner. */
  run?: string | null;
  /** Ordered by step. */
  points: Point[];
}

export interface Mark {
  step: number;
  label: string;
}

export type Span = [low: number, high: number];

export interface Appearance {
  /** The weight of the past in the moving average, from 0 to just under 1. */
  smoothing: number;
  logScale: boolean;
}

/** TensorBoard's debiased moving average. Non-finite values pass through and do not count. */
export function smooth(points: Point[], weight: number): number[] {
  let sum = 0;
  let total = 0;
  return points.map(({ value, mean, count }) => {
    if (weight === 0 || !Number.isFinite(value)) return value;
    const kept = weight ** count;
    sum = sum * kept + mean * (1 - kept);
    total = total * kept + (1 - kept);
    return sum / total;
  });
}

/** The index of the point nearest to `step`, or -1 with no points. */
export function nearest(points: Point[], step: number): number {
  let best = -1;
  let bestDistance = Infinity;
  points.forEach((point, index) => {
    const distance = Math.abs(point.step - step);
    if (distance <= bestDistance) [best, bestDistance] = [index, distance];
  });
  return best;
}

/** Puts finer points in the place of the stretch of `points` that they cover. */
export function withDetail(points: Point[], detail: Point[] = []): Point[] {
  const [first, last] = [detail[0], detail.at(-1)];
  if (!first || !last) return points;
  return [
    ...points.filter((point) => point.step < first.step),
    ...detail,
    ...points.filter((point) => point.step > last.step),
  ];
}
