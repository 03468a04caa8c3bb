import { expect, test } from "vitest";
import * as format from "../src/format";

test.each([
  [0.123456, "0.1235"],
  [0.1 + 0.2, "0.3"],
  [-0, "0"],
  [0.001, "0.001"],
  [0.00099996, "0.001"],
  [-0.00012345678, "-1.235e-4"],
  [999_940, "999900"],
  [999_960, "1e+6"],
  [Number.MIN_VALUE, "5e-324"],
  [NaN, "NaN"],
  [Infinity, "∞"],
  [-Infinity, "−∞"],
])("the value %d reads %s", (value, text) => {
  expect(format.formatValue(value)).toBe(text);
});

test.each([
  [0, "0 s"],
  [0.1, "1 s"],
  [59.5, "1 min 0 s"],
  [3599, "59 min 59 s"],
  [3599.5, "1 h 0 min"],
  [90_060, "25 h 1 min"],
])("%d seconds read %s", (seconds, text) => {
  expect(format.formatDuration(seconds)).toBe(text);
});

test("a compact count has three digits, and rounds into the next unit", () => {
  const counts = [999, 1234, 45_678, 999_999];
  expect(counts.map(format.formatCompact)).toEqual(["999", "1.23k", "45.7k", "1M"]);
});

test("bytes are in binary units, as in the kernel", () => {
  expect([0, 512.4 * 2 ** 20, 2 ** 30 - 1, 25.77e9].map(format.formatBytes)).toEqual([
    "0 MiB",
    "512 MiB",
    "1.0 GiB",
    "24.0 GiB",
  ]);
});

test("only one of a thing is singular", () => {
  const words = [0, 1, 1001].map((count) => format.plural(count, "epoch"));
  expect(words).toEqual(["0 epochs", "1 epoch", "1,001 epochs"]);
});
