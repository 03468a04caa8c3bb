import { expect, test } from "vitest";
import { type ChartIndex, hasEnded, unpack } from "../../src/panel/protocol";
import { point } from "../support";

function chart(...lengths: number[]): ChartIndex {
  const lines = lengths.map((length, color) => ({ name: "loss", color, length, total: length }));
  return { title: "loss", axis: "epoch", lines };
}

/** A websocket's buffer starts anywhere in its frame, so it need not be aligned. */
function packed(...numbers: number[]): DataView {
  const view = new DataView(new ArrayBuffer(3 + 8 * numbers.length), 3);
  numbers.forEach((number, index) => view.setFloat64(8 * index, number, true));
  return view;
}

test("points are dealt to the lines in order, past an empty line", () => {
  const buffer = packed(1, 0.5, 0.4, 3, 2, NaN, NaN, 1, 2 ** 40, -Infinity, -Infinity, 1);
  const charts = unpack([chart(2, 0), chart(1)], buffer);
  expect(charts.map((lines) => lines.map((line) => line.points))).toEqual([
    [[point(1, 0.5, { mean: 0.4, count: 3 }), point(2, NaN)], []],
    [[point(2 ** 40, -Infinity)]],
  ]);
});

test("a buffer that is too short is an error, not a curve", () => {
  expect(() => unpack([chart(2)], packed(1, 2, 3, 4))).toThrow(RangeError);
});

test("a run that is paused or recovering has not ended", () => {
  const [live, ended] = ["queued starting running paused recovering", "finished stopped failed"];
  expect(`${live} ${ended}`.split(" ").filter(hasEnded)).toEqual(ended.split(" "));
});
