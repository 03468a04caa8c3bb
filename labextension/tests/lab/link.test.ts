import { expect, test, vi } from "vitest";
import { Link } from "../../src/lab/link";
import type { State } from "../../src/lab/protocol";
import { run, state, useFreshPage } from "../support";
import { Cell, notebookOf } from "./notebook";

useFreshPage();

const watch = (workers: boolean) => ({ type: "watch", protocol: 1, workers });

async function open(source = "") {
  const notebook = notebookOf(new Cell(source));
  const link = new Link(notebook.panel.context);
  await link.context.ready;
  return { ...notebook, link };
}

test.each(["%load_ext nbcluster", "%%cluster"])("a notebook with %s is greeted", async (source) => {
  expect((await open(source)).kernel.requests).toEqual([watch(false)]);
});

test("any other notebook's kernel hears nothing until it loads nbcluster", async () => {
  const { kernel, link } = await open("from sklearn import cluster");
  link.showWorkers(true);
  vi.advanceTimersByTime(100_000);
  expect(kernel.requests).toEqual([]);
  kernel.say({ type: "loaded" });
  expect(kernel.requests).toEqual([watch(true)]);
});

test("the workers' figures are asked for again while they are in view", async () => {
  const { kernel, link, disposed } = await open();
  kernel.say(state());
  link.showWorkers(true);
  link.showWorkers(true);
  vi.advanceTimersByTime(30_000);
  link.showWorkers(false);
  vi.advanceTimersByTime(100_000);
  expect(kernel.requests).toEqual([watch(false), watch(true), watch(true), watch(false)]);
  link.showWorkers(true);
  disposed.emit();
  expect(vi.getTimerCount()).toBe(0);
});

test("a restart forgets the old kernel, even if that speaks once more", async () => {
  const { kernel, session, link } = await open();
  const old = state({ runs: [run()] });
  kernel.say(old);
  session.statusChanged.emit("restarting");
  expect(link.state.runs).toEqual([]);
  kernel.say(old);
  session.connectionStatusChanged.emit("connected");
  expect(link.state.runs).toEqual([]);

  const earlier: (State | null)[] = [];
  link.changed.connect((_, before) => earlier.push(before));
  kernel.say(old);
  kernel.say(state());
  expect(earlier).toEqual([null, old]);
});

test("a socket that only reconnects keeps the state, and greets again", async () => {
  const { kernel, session, link } = await open();
  kernel.say(state({ runs: [run()] }));
  session.connectionStatusChanged.emit("connected");
  expect(link.state.runs).toHaveLength(1);
  expect(kernel.requests).toEqual([watch(false), watch(false)]);
});

test("Connect loads nbcluster once, and what was typed goes as data, never as code", async () => {
  const { kernel, link } = await open();
  Object.assign(link.typed, { target: "'); quit() #", workers: " 2" });
  await link.connect();
  expect(kernel.requests[0]).toEqual({ type: "connect", target: "'); quit() #", workers: "2" });
  kernel.say(state());
  await link.connect();
  expect(kernel.executed).toEqual(["get_ipython().extension_manager.load_extension('nbcluster')"]);
});

test("a kernel that cannot load nbcluster says why", async () => {
  const { kernel, link } = await open();
  kernel.replies.push({ status: "error", ename: "ImportError", evalue: "no dask" });
  await link.connect();
  expect(link.state.activity).toBe("");
  expect(link.state.error).toBe("This kernel could not load nbcluster. ImportError: no dask");
  expect(kernel.requests).toEqual([]);
});

test("Connect behind a cell that fails tries again", async () => {
  const { kernel, link } = await open();
  kernel.replies.push({ status: "aborted" });
  await link.connect();
  expect([kernel.executed.length, kernel.requests[0]?.type]).toEqual([2, "connect"]);
});

test("each notebook has its own typed address", async () => {
  const [first, second] = [await open(), await open()];
  first.link.typed.target = "head";
  await second.link.connect();
  expect(second.kernel.requests[0]).toEqual({ type: "connect", target: "", workers: "" });
});

test("a click that the kernel is slow to take is known to wait", async () => {
  const { kernel, link } = await open();
  link.send({ type: "control", action: "pause", run: "a" });
  vi.advanceTimersByTime(1000);
  expect(link.receipts.isOverdue).toBe(true);
  kernel.say({ type: "taken" });
  expect(link.receipts.isOverdue).toBe(false);
});
