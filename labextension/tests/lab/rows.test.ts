import { expect, test, vi } from "vitest";
import { element, setText } from "../../src/dom";
import type { Worker } from "../../src/lab/protocol";
import { Section } from "../../src/lab/rows";
import { RunRow } from "../../src/lab/runs";
import { WorkerRow } from "../../src/lab/workers";
import { expectOnlyText, find, MARKUP, progress, run, texts, useFreshPage } from "../support";

useFreshPage();

const WORKER: Worker = {
  ...{ address: "tls://10.0.0.3:4021", host: "10.0.0.3", gpus: 0, threads: 1, run: null },
  ...{ cpu_percent: 0, memory_used_bytes: 0, memory_bytes: 0 },
};

test("a section follows its items, and a row keeps its focus as others come and go", () => {
  const createRow = () => {
    const node = element("li", { tabindex: "0" });
    return { node, update: (item: string) => setText(node, item) };
  };
  const section = new Section("Runs", (item: string) => item.charAt(0), createRow);
  const node = document.body.appendChild(section.node);
  section.update(["a1", "b1"]);
  const kept = find(node, "li:last-child");
  kept.focus();
  for (const items of [["b2"], ["c1", "b3", "a2"]]) {
    section.update(items);
    expect(texts(node, "li")).toEqual(items);
    expect(document.activeElement).toBe(kept);
  }
  section.update(["a2", "b3", "c1"]);
  expect(texts(node, "li")).toEqual(["a2", "b3", "c1"]);
  expect(node.hidden).toBe(false);
  section.update([]);
  expect(node.hidden).toBe(true);
});

test("a run's row has controls until it ends, and then its time and its logs", () => {
  const openFolder = vi.fn();
  const row = new RunRow(vi.fn(), openFolder);
  const [controls, logs] = [find(row.node, "fieldset"), find(row.node, ".nbc-link")];
  row.update(run({ state: "starting" }));
  expect(texts(row.node, ".nbc-muted:not([hidden])")).toEqual(["2 workers"]);
  expect([controls.hidden, logs.hidden]).toEqual([false, true]);
  row.update(run({ state: "finished", progress: progress(), seconds: 61, logs: "logs/a b" }));
  expect(texts(row.node, ".nbc-muted:not([hidden])")).toEqual(["2 epochs · 1 min 1 s"]);
  expect([controls.hidden, logs.hidden]).toEqual([true, false]);
  logs.click();
  expect(openFolder).toHaveBeenCalledWith("logs/a b");
});

test("a worker's meters stay within bounds, also for a machine that reports no memory", () => {
  const row = new WorkerRow();
  row.update({ ...WORKER, cpu_percent: 250 });
  const meters = row.node.querySelectorAll("[role=meter]");
  expect(Array.from(meters, (meter) => meter.getAttribute("aria-valuenow"))).toEqual(["100", "0"]);
  expect(texts(row.node, ".nbc-name, .nbc-state, .nbc-muted:not([hidden])")).toEqual([
    "10.0.0.3:4021",
    "idle",
    "1 core · no GPU",
  ]);
});

test("names, failures and hosts stay text", () => {
  const [runRow, workerRow] = [new RunRow(vi.fn(), vi.fn()), new WorkerRow()];
  runRow.update(run({ name: MARKUP, state: "failed", failure: MARKUP }));
  workerRow.update({ ...WORKER, host: MARKUP, run: MARKUP });
  expectOnlyText(runRow.node, 2);
  expectOnlyText(workerRow.node, 2);
});

test("a recovering run gives its reason, and a detached one its way back", () => {
  const row = new RunRow(vi.fn(), vi.fn());
  const notes = () => texts(row.node, ".nbc-note:not([hidden]), nbcluster-attach:not([hidden])");
  row.update(run({ state: "recovering", recovery: "Rank 1 was lost." }));
  expect(notes()).toEqual(["Rank 1 was lost."]);
  row.update(run({ state: "detached", failure: "No answer.", rejoin: "%cluster attach" }));
  expect(notes()).toEqual(["No answer.", "%cluster attach"]);
});
