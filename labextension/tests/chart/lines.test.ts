import { expect, test } from "vitest";
import { nearest, smooth, withDetail } from "../../src/chart/lines";
import { point } from "../support";

const line = (...values: number[]) => values.map((value, step) => point(step, value));

test("the moving average starts at the first value, not at zero", () => {
  expect(smooth(line(3, 6, 1), 0.5)).toEqual([3, 5, 19 / 7]);
});

test("with no smoothing, a thinned point shows its spike and not its mean", () => {
  expect(smooth([point(0, 99, { mean: 1, count: 50 })], 0)).toEqual([99]);
});

test("values that are not finite pass through, and leave the average alone", () => {
  expect(smooth(line(NaN, 3, Infinity, 6), 0.5)).toEqual([NaN, 3, Infinity, 5]);
});

test("a thinned point weighs as much as the points that it stands for", () => {
  const whole = smooth(line(1, 4, 4, 4), 0.9);
  const thinned = smooth([point(0, 1), point(3, 40, { mean: 4, count: 3 })], 0.9);
  expect(thinned[1]).toBeCloseTo(whole[3] ?? NaN, 12);
});

test("the nearest point may be at either end, and of two it is the later", () => {
  const points = [point(10, 0), point(20, 0), point(40, 0)];
  expect([-5, 14, 15, 1e9].map((step) => nearest(points, step))).toEqual([0, 0, 1, 2]);
  expect(nearest([], 3)).toBe(-1);
});

test("detail replaces the stretch that it covers, with its ends", () => {
  const coarse = [0, 10, 20, 30].map((step) => point(step, 0));
  const fine = [10, 15, 20].map((step) => point(step, 1));
  expect(withDetail(coarse, fine)).toEqual([coarse[0], ...fine, coarse[3]]);
  expect(withDetail(coarse, [])).toBe(coarse);
});
