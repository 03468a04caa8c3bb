import { expect, test, vi } from "vitest";
import { Output } from "../../src/panel/output";
import { Preferences } from "../../src/panel/preferences";
import { expectOnlyText, MARKUP, useFreshPage } from "../support";

useFreshPage();

function open(rank: number | null) {
  const [send, preferences] = [vi.fn(), new Preferences()];
  preferences.outputRank = rank;
  const output = new Output(send, preferences);
  const update = (count: number) => output.update(count);
  update(0);
  return { send, output, update };
}

test("closed output is never fetched", () => {
  const { send, output, update } = open(null);
  update(1);
  expect(output.node.hidden).toBe(true);
  expect(send).not.toHaveBeenCalled();
});

test("a flood of output is fetched on opening, at its start and at its end", () => {
  const { send, update } = open(0);
  for (let count = 1; count < 100; count++) update(count);
  vi.runAllTimers();
  expect(send.mock.calls).toEqual(Array(3).fill([{ type: "logs", rank: 0 }]));
});

test("a late reply for another rank is ignored, and what is printed stays text", () => {
  const { output } = open(1);
  output.receive(0, "late");
  expect(output.node.textContent).toBe("Loading…");
  output.receive(1, "");
  expect(output.node.textContent).toBe("Rank 1 has printed nothing.");
  output.receive(1, MARKUP);
  expectOnlyText(output.node);
});
