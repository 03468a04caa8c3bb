/** Messages as the kernel sends them, and ways to read what is drawn. */
import { afterEach, beforeEach, expect, vi } from "vitest";
import type { Point } from "../src/chart/lines";
import type { Run, State } from "../src/lab/protocol";
import type { Progress } from "../src/panel/protocol";

/** What a user could call a run, or a cell could print. */
export const MARKUP = `<img src=x onerror="alert(1)"> &amp; <script>alert(2)</script>`;

export function expectOnlyText(node: Element, times = 1): void {
  expect(node.textContent.split(MARKUP)).toHaveLength(times + 1);
  expect(node.querySelector("img, script")).toBeNull();
}

export function find(node: Element, selector: string): HTMLElement {
  const found = node.querySelector<HTMLElement>(selector);
  if (!found) throw new Error(`Nothing matches ${selector}`);
  return found;
}

export function findInput(node: Element, selector = ""): HTMLInputElement {
  return find(node, `input${selector}`) as HTMLInputElement;
}

export function texts(node: Element, selector: string): string[] {
  return Array.from(node.querySelectorAll(selector), (each) => each.textContent);
}

/** Gives each test of the file an empty page, and a clock that only the test moves. */
export function useFreshPage(): void {
  beforeEach(() => void vi.useFakeTimers());
  afterEach(() => {
    vi.useRealTimers();
    document.body.replaceChildren();
  });
}

export function point(step: number, value: number, changes: Partial<Point> = {}): Point {
  return { step, value, mean: value, count: 1, ...changes };
}

export function progress(changes: Partial<Progress> = {}): Progress {
  return {
    completed_epochs: 2,
    epoch: 2,
    epochs: 10,
    step: 50,
    steps: 100,
    samples_per_second: null,
    seconds_left: null,
    learning_rate: null,
    split: null,
    ...changes,
  };
}

export function run(changes: Partial<Run> = {}): Run {
  return {
    id: "a",
    name: "run-1",
    state: "running",
    progress: null,
    workers: 2,
    is_trial: false,
    seconds: null,
    failure: "",
    refusal: "",
    recovery: "",
    rejoin: "",
    elsewhere: "",
    logs: null,
    ...changes,
  };
}

export function state(changes: Partial<State> = {}): State {
  return {
    type: "state",
    protocol: 1,
    activity: "",
    error: "",
    cluster: null,
    workers: null,
    runs: [],
    panels: [],
    cells: [],
    ...changes,
  };
}
