import { expect, test } from "vitest";
import { ProgressBar, progressText, TimeSplit } from "../../src/panel/progress";
import { hasEnded, type Progress } from "../../src/panel/protocol";
import { progress, run, texts } from "../support";

const SPEED = { samples_per_second: 12_345, seconds_left: 75 };

test.each<[string, Partial<Progress>, string]>([
  ["running", SPEED, "epoch 3/10 · step 50/100 · 12.3k samples/s · 1 min 15 s left"],
  ["running", { epochs: null, step: 1200, steps: null }, "epoch 3 · step 1,200"],
  ["running", { step: 0, steps: null, seconds_left: 0 }, "epoch 3/10 · 0 s left"],
  ["paused", { global_batch: 2048 }, "epoch 3/10 · step 50/100 · global batch 2,048"],
  ["running", { epoch: 10, step: 0 }, "epoch 10/10 done"],
  ["running", { epoch: 10, step: 5 }, "epoch 10/10 · step 5/100"],
  ["paused", { step: 0 }, "epoch 2/10 done"],
  ["paused", { epoch: 0, step: 0 }, "epoch 1/10 · step 0/100"],
  ["recovering", SPEED, "epoch 3/10 · step 50/100"],
  ["stopped", SPEED, "2 epochs · 12.3k samples/s"],
  ["failed", { completed_epochs: 0 }, ""],
])("%s at %j reads %j", (state, changes, text) => {
  expect(progressText(run({ state, progress: progress(changes) }), hasEnded(state))).toBe(text);
});

test("the brief form has no step and no speed", () => {
  const text = progressText(run({ progress: progress(SPEED) }), false, { brief: true });
  expect(text).toBe("epoch 3/10 · 1 min 15 s left");
});

test("a place in line shows only until the run ends", () => {
  const queued = run({ queued: { place: 2, waiting: 5 } });
  expect(progressText(queued, false)).toBe("place 2 of 5 in line");
  expect(progressText(queued, true)).toBe("");
});

test.each<[string, Partial<Progress>, string | null]>([
  ["running", {}, "25"],
  ["running", { steps: null }, "20"],
  ["running", { epoch: 12 }, "100"],
  ["running", { epochs: null }, null],
  ["running", { epochs: 0 }, null],
  ["stopped", {}, "25"],
  ["finished", {}, "100"],
])("the bar when %s at %j is at %j", (state, changes, percent) => {
  const bar = new ProgressBar();
  bar.update(run({ state, progress: progress(changes) }));
  expect(bar.node.getAttribute("aria-valuenow")).toBe(percent);
});

const SHOWN = ".nbc-entry:not([hidden])";

test("the split of time is in percent, and hidden before any has passed", () => {
  const split = new TimeSplit();
  split.update({ compute: 0, input: 0, network: 0 });
  expect(split.node.hidden).toBe(true);
  split.update({ compute: 6, input: 0, network: 2 });
  expect(split.node.hidden).toBe(false);
  expect(texts(split.node, SHOWN)).toEqual(["compute 75%", "input 0%", "network 25%"]);
});

test("where the network's share is not known, it is named with the computing", () => {
  const split = new TimeSplit();
  split.update({ compute: 9, input: 1, network: 0 }, "", false);
  expect(texts(split.node, SHOWN)).toEqual(["compute and network 90%", "input 10%"]);
});

test("the wait for a slow rank is shown apart, and the advice stays text", () => {
  const split = new TimeSplit();
  split.update({ compute: 4, input: 0, network: 1, slow_rank: 5 }, "`map(<b>)` is not split");
  expect(texts(split.node, SHOWN)).toContain("slow rank 50%");
  expect(texts(split.node, ".nbc-advice")).toEqual(["`map(<b>)` is not split"]);
});

test("a paused run has no time left", () => {
  const paused = run({ state: "paused", progress: progress({ seconds_left: 90 }) });
  expect(progressText(paused, false)).toBe("epoch 3/10 · step 50/100");
});
