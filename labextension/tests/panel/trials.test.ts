import { expect, test, vi } from "vitest";
import { Preferences } from "../../src/panel/preferences";
import type { Sweep, Trial } from "../../src/panel/protocol";
import { TrialTable } from "../../src/panel/trials";
import { expectOnlyText, find, findInput, MARKUP, texts } from "../support";

function show(trials: Partial<Trial>[], changes: Partial<Sweep> = {}) {
  const sweep: Sweep = {
    ...{ name: "sweep-1", state: "running", tally: "", done: 0, names: ["lr"], metric: "loss" },
    ...{ maximize: false, best: null, halted: false, closed: false, rejoin: "" },
    trials: trials.map((each, index) => ({
      ...{ number: index + 1, state: "running", note: "", params: [], value: "", place: index },
      ...{ epochs: 0, color: null, can_stop: true, events: 0, ...each },
    })),
    ...changes,
  };
  const send = vi.fn();
  const update = () => table.update(sweep);
  const table: TrialTable = new TrialTable(send, new Preferences(), update);
  update();
  const { node } = table;
  const sortBy = (column: number) => {
    find(node, `[role=columnheader]:nth-child(${column + 1}) button`).click();
    return texts(node, "[role=cell]:first-child").join(" ");
  };
  return { node, sweep, send, update, sortBy };
}

test("numbers sort by value and before text, and a second click reverses", () => {
  const values: Trial["params"] = [
    ["'layer10'", null],
    ["0.01", 0.01],
    ["'layer9'", null],
    ["1e-05", 1e-5],
    ["0", 0],
  ];
  const { sortBy } = show(values.map((value) => ({ params: [value] })));
  expect(sortBy(1)).toBe("#5 #4 #2 #3 #1");
  expect(sortBy(1)).toBe("#1 #3 #2 #4 #5");
});

test.each([
  [false, "ascending"],
  [true, "descending"],
])("the metric sorts the best first; with maximize %j that is %s", (maximize, direction) => {
  const trials = [{ place: 2 }, { place: 0, value: "0.9" }, { place: 1, value: "0.5" }];
  const { node, sortBy } = show(trials, { maximize, best: 2 });
  expect(sortBy(2)).toBe("#2 #3 #1");
  expect(texts(node, "[role=cell]:nth-child(3)")).toEqual(["0.9 · best", "0.5", "–"]);
  expect(texts(node, `[aria-sort=${direction}]`)).toEqual(["loss"]);
});

test("equal trials keep their order in both directions", () => {
  const { sortBy } = show([{ epochs: 5 }, { epochs: 1 }, { epochs: 5 }]);
  expect([sortBy(3), sortBy(3)]).toEqual(["#2 #1 #3", "#1 #3 #2"]);
});

test("an update that crosses a tick does not undo it, but the kernel's answer may", () => {
  const { node, sweep, send, update } = show([{}]);
  const box = findInput(node);
  box.checked = true;
  box.dispatchEvent(new Event("change"));
  update();
  expect(send.mock.calls).toEqual([[{ type: "draw", trial: 1, on: true }]]);
  expect(box.checked).toBe(true);
  for (const color of [0, null]) {
    sweep.trials = sweep.trials.map((trial) => ({ ...trial, color }));
    update();
    expect(box.checked).toBe(color !== null);
  }
});

test("a trial that waits can be stopped, but not drawn or read", () => {
  const { node, send } = show([{ state: "waiting" }]);
  expect(findInput(node).disabled).toBe(true);
  expect(find(node, "[aria-label^=Output]").style.visibility).toBe("hidden");
  find(node, "[aria-label^=Stop]").click();
  expect(send.mock.calls).toEqual([[{ type: "stop", trial: 1 }]]);
});

test("names, values and failures stay text", () => {
  const trial: Partial<Trial> = { params: [[MARKUP, null]], state: "failed", note: MARKUP };
  expectOnlyText(show([trial], { names: [MARKUP], metric: MARKUP }).node, 4);
});
