/** Ranges and ticks. A log scale plots logarithms on a linear axis, so it can fit any range. */
import { formatCompact, formatCount, formatValue } from "../format";
import type { Span } from "./lines";

/** Where `value` goes on the vertical axis, or null if it has no place there. */
export function height(value: number, logScale: boolean): number | null {
  const placed = logScale ? Math.log10(value) : value;
  // Nearer the largest float, the span of the axis would overflow.
  return Number.isFinite(placed) ? Math.max(-1e300, Math.min(placed, 1e300)) : null;
}

export function padded(low: number | null, high: number | null, logScale = false): Span {
  if (low === null || high === null) return [0, 1];
  // A difference of logarithms is already relative to the values' size.
  const flat = high - low <= (logScale ? 1e-9 : Math.max(Math.abs(high) * 1e-9, 1e-300));
  const aroundFlat = logScale ? 0.05 : Math.abs(high) > 1e-290 ? Math.abs(high) * 0.1 : 1;
  const padding = flat ? aroundFlat : (high - low) * 0.08;
  return [low - padding, high + padding];
}

export function linearTicks([low, high]: Span, most: number, smallest = 0): number[] {
  const rough = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(smallest, ([1, 2, 5].find((n) => n * power >= rough) ?? 10) * power);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

export function logTicks([low, high]: Span, most: number): number[] {
  if (high - low > 2) return linearTicks([low, high], most, 1);
  if (high - low < 1) {
    // Within the decade, since the values themselves may be beyond the range of a float.
    const decade = Math.floor(low);
    const within = linearTicks([10 ** (low - decade), 10 ** (high - decade)], most);
    return within.map((tick) => decade + Math.log10(tick));
  }
  return linearTicks([low - 1, high], Infinity, 1)
    .flatMap((decade) => [1, 2, 5].map((n) => decade + Math.log10(n)))
    .filter((tick) => tick >= low && tick <= high);
}

export function stepLabels(ticks: number[]): string[] {
  const exact = ticks.every((tick) => Number(tick.toPrecision(3)) === tick);
  return ticks.map(exact ? formatCompact : formatCount);
}

export function valueLabels(ticks: number[], logScale: boolean): string[] {
  return ticks.map((tick) => (logScale ? powerOfTen(tick) : formatValue(tick, 11)));
}

function powerOfTen(exponent: number): string {
  if (Math.abs(exponent) < 300) return formatValue(10 ** exponent, 11);
  const decade = Math.floor(exponent + 1e-12);
  return `${formatValue(10 ** (exponent - decade), 11)}e${decade < 0 ? "" : "+"}${decade}`;
}
