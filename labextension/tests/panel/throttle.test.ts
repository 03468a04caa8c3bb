import { expect, test, vi } from "vitest";
import { throttle } from "../../src/panel/throttle";
import { useFreshPage } from "../support";

useFreshPage();

function timesOfAction(calls: number[]): number[] {
  const start = Date.now();
  const times: number[] = [];
  const call = throttle(() => times.push(Date.now() - start), 100);
  for (const time of calls) setTimeout(call, time);
  vi.runAllTimers();
  return times;
}

test.each([
  { calls: [0], actions: [0] },
  { calls: [0, 10, 20, 99], actions: [0, 100] },
  { calls: [0, 50, 150], actions: [0, 100, 200] },
  { calls: [0, 50, 350], actions: [0, 100, 350] },
])("calls at $calls act at $actions", ({ calls, actions }) => {
  expect(timesOfAction(calls)).toEqual(actions);
});
