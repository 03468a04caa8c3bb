import { expect, test } from "vitest";
import { legend, legendEntry } from "../../src/chart/legend";
import { expectOnlyText, MARKUP, point } from "../support";

test("the legend has each line's last value, and each kind of flag once", () => {
  const entries = legend([
    { name: "train", color: 0, points: [point(0, NaN), point(1, NaN), point(2, 0.25)] },
    { name: "empty", color: 1, points: [] },
    { name: "validation", color: 2, points: [point(0, Infinity)] },
  ]);
  const words = entries.map((entry) => entry.textContent);
  expect(words).toEqual(["train: 0.25", "validation: ∞", "▲ NaN, ∞"]);
});

test("a smoothed value shows only if it reads differently", () => {
  expect(legendEntry({ color: 0, name: "" }, 0.5, 0.500001).textContent).toBe("0.5");
  expect(legendEntry({ color: 0, name: "" }, 0.5, 0.6).textContent).toBe("0.5 (smoothed 0.6)");
});

test("a scalar's name stays text", () => {
  expectOnlyText(legendEntry({ color: 0, name: MARKUP }, 1));
});

test("values that a log scale cannot show are named", () => {
  const lines = [{ name: "", color: 0, points: [point(0, -1), point(1, 2)] }];
  expect(legend(lines, true).at(-1)?.textContent).toBe("▼ 0 or less, off the log scale");
  expect(legend(lines)).toHaveLength(1);
});
