import { expect, test } from "vitest";
import * as axes from "../../src/chart/axes";
import type { Span } from "../../src/chart/lines";

test("a value that an axis cannot show has no height", () => {
  for (const value of [NaN, Infinity, -Infinity]) expect(axes.height(value, false)).toBeNull();
  for (const value of [0, -1]) expect(axes.height(value, true)).toBeNull();
  expect(axes.height(-1, false)).toBe(-1);
  expect(axes.height(0.001, true)).toBe(-3);
});

test("a range is padded, and an empty or flat one is opened", () => {
  expect(axes.padded(0, 100)).toEqual([-8, 108]);
  expect(axes.padded(null, null)).toEqual([0, 1]);
  expect(axes.padded(0, 0)).toEqual([-1, 1]);
  expect(axes.padded(-10, -10)).toEqual([-11, -9]);
});

test.each<Span>([
  [0.69, 2.3],
  [-3, 7],
  [0.3, 0.1 + 0.2],
  [1, 1 + 1e-8],
  [1e-30, 1e30],
  [1e-45, 3e-45],
  [-Number.MAX_VALUE, Number.MAX_VALUE],
])("values from %d to %d get a few ticks, inside the axis and distinct", (least, most) => {
  for (const logScale of least > 0 ? [false, true] : [false]) {
    const span = axes.padded(axes.height(least, logScale), axes.height(most, logScale));
    const ticks = (logScale ? axes.logTicks : axes.linearTicks)(span, 6);
    expect(ticks.length).toBeGreaterThanOrEqual(2);
    expect(ticks.length).toBeLessThanOrEqual(7);
    expect(ticks.filter((tick) => !(tick >= span[0] && tick <= span[1]))).toEqual([]);
    expect(new Set(axes.valueLabels(ticks, logScale)).size).toBe(ticks.length);
  }
});

test("ticks fall on round numbers, whose labels show no rounding error", () => {
  const ticks = axes.linearTicks([0.05, 0.45], 5);
  expect(axes.valueLabels(ticks, false)).toEqual(["0.1", "0.2", "0.3", "0.4"]);
});

test("an axis of epochs has no tick between two epochs", () => {
  expect(axes.linearTicks([1, 3], 10, 1)).toEqual([1, 2, 3]);
});

test.each([
  [5e-4, 2, ["0.001", "0.01", "0.1", "1"]],
  [0.15, 6, ["0.2", "0.5", "1", "2", "5"]],
  [0.25, 0.65, ["0.3", "0.4", "0.5", "0.6"]],
])("a log axis from %d to %d is marked %j", (low, high, labels) => {
  const ticks = axes.logTicks([Math.log10(low), Math.log10(high)], 5);
  expect(axes.valueLabels(ticks, true)).toEqual(labels);
});

test("steps are abbreviated only where that loses nothing", () => {
  expect(axes.stepLabels([0, 2500, 5000])).toEqual(["0", "2.5k", "5k"]);
  expect(axes.stepLabels([10_000, 10_020])).toEqual(["10,000", "10,020"]);
});

test.each<[number, number]>([
  [1, 1 + 1e-11],
  [1 - 1e-13, 1 + 1e-15],
  [1, 1],
  [1, 1 + 1e-8],
  [5e-324, 5e-324],
  [5e-324, 1e-323],
  [5e-324, 1],
  [1.6e308, 1.79e308],
])("a log axis from %d to %d has distinct, finite labels inside it", (low, high) => {
  const span = axes.padded(axes.height(low, true), axes.height(high, true), true);
  const ticks = axes.logTicks(span, 6);
  expect(ticks.length).toBeGreaterThanOrEqual(2);
  expect(ticks.every((tick) => tick >= span[0] && tick <= span[1])).toBe(true);
  const labels = axes.valueLabels(ticks, true);
  expect(new Set(labels).size).toBe(ticks.length);
  expect(labels.join(" ")).not.toMatch(/NaN|∞|(^| )0( |$)/);
});
