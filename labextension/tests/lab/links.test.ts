/** What follows from a kernel's messages: notifications, restored panels and the status bar. */
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Signal } from "@lumino/signaling";
import { describe, expect, test, vi } from "vitest";
import { Links } from "../../src/lab/links";
import { LIVE_MIME } from "../../src/panel/protocol";
import type { Execution, Run } from "../../src/lab/protocol";
import { createStatusItem, runInFocus } from "../../src/lab/statusbar";
import { expectOnlyText, find, MARKUP, progress, run, state } from "../support";
import { Cell, notebookOf } from "./notebook";

// JupyterLab's own packages need a browser to load.
const notify = vi.hoisted(() => ({ error: vi.fn(), success: vi.fn() }));
vi.mock("@jupyterlab/apputils", () => ({ Notification: notify }));
vi.mock("@jupyterlab/cells", () => ({ isCodeCellModel: (cell: object) => cell instanceof Cell }));
vi.mock("../../src/lab/icon", () => ({ clusterIcon: { element: () => "" } }));
vi.mock("../../src/panel/cover", () => ({ cover: vi.fn() }));
vi.mock("@lumino/widgets", () => ({ Widget: Object }));

function trackerOf(...panels: NotebookPanel[]) {
  return {
    currentWidget: panels[0],
    forEach: (visit: (panel: NotebookPanel) => void) => panels.forEach(visit),
    widgetAdded: new Signal({}),
    currentChanged: new Signal({}),
  };
}

async function open(...cells: Cell[]) {
  const { kernel, panel } = notebookOf(...cells);
  const links = new Links(trackerOf(panel) as unknown as INotebookTracker);
  await panel.context.ready;
  return { kernel, links };
}

test("views of a notebook share its link, and only the current notebook is followed", async () => {
  const [first, second] = [notebookOf(), notebookOf()];
  const view = Object.create(first.panel) as NotebookPanel;
  const tracker = trackerOf(first.panel, second.panel, view);
  const links = new Links(tracker as unknown as INotebookTracker);
  await view.context.ready;
  const [link, changed] = [links.current, vi.fn()];
  links.changed.connect(changed);
  tracker.currentWidget = view;
  expect(links.current).toBe(link);
  second.kernel.say(state());
  expect(changed).not.toHaveBeenCalled();
  first.kernel.say(state());
  expect(changed).toHaveBeenCalledOnce();
  tracker.currentWidget = undefined;
  expect(links.current).toBeNull();
});

describe("notifications", () => {
  const said = (kind: keyof typeof notify) => notify[kind].mock.calls.map(([text]) => String(text));

  test.each<[Partial<Run>, string[]]>([
    [{ state: "finished", seconds: 9 }, []],
    [{ state: "finished", seconds: 10 }, ["run-1 in mnist.ipynb finished after 10 s."]],
    [
      { state: "stopped", seconds: 3, progress: progress() },
      ["run-1 in mnist.ipynb stopped after 2 epochs (3 s)."],
    ],
    [{ state: "finished", seconds: 99, is_trial: true }, []],
    [{ state: "recovering", progress: progress() }, []],
  ])("a run that becomes %j gives %j, once", async (changes, messages) => {
    const { kernel } = await open();
    for (const each of [run(), run(changes), run(changes)]) kernel.say(state({ runs: [each] }));
    expect(said("success")).toEqual(messages);
  });

  test("a failure is told however quick it was, but not again after a reload", async () => {
    const { kernel } = await open();
    const old = run({ state: "failed", failure: "KeyError" });
    kernel.say(state({ runs: [old] }));
    kernel.say(state({ runs: [old, { ...old, id: "b", failure: "ValueError" }] }));
    expect(said("error")).toEqual(["run-1 in mnist.ipynb failed. ValueError"]);
  });
});

describe("after a reload", () => {
  const output = (name: string, type = "text/plain") => ({
    output_type: "display_data",
    data: { [type]: name },
    metadata: {},
  });
  const ended = { cell: "cell", request: "r", client: "old page", count: 2, version: 5 };
  const cells = (changes: Partial<Execution> = {}) =>
    state({ cells: [{ ...ended, seen: false, live: false, ...changes }] });
  const reply = { type: "outputs", request: "r", count: 2, since: 0, version: 5 } as const;

  test.each([
    { name: "a cell that is running", shown: [], count: null, is: { live: true }, asked: 1 },
    { name: "one that ended unseen", shown: [], count: null, is: {}, asked: 1 },
    {
      name: "an earlier run's output",
      shown: [output("")],
      count: 1,
      is: { seen: true },
      asked: 1,
    },
    {
      name: "a live panel",
      shown: [output("", LIVE_MIME)],
      count: 2,
      is: { seen: true },
      asked: 1,
    },
    { name: "output that was saved", shown: [output("")], count: 2, is: { seen: true }, asked: 0 },
    { name: "output that was cleared", shown: [], count: null, is: { seen: true }, asked: 0 },
    { name: "this page's own", shown: [], count: null, is: { client: "this page" }, asked: 0 },
    { name: "a deleted cell", shown: [], count: null, is: { cell: "gone" }, asked: 0 },
  ])("$name is asked for $asked times", async ({ shown, count, is, asked }) => {
    const { kernel } = await open(Object.assign(new Cell("", shown), { executionCount: count }));
    kernel.say(cells(is));
    kernel.say(cells(is));
    expect(kernel.requests.filter(({ type }) => type === "outputs")).toHaveLength(asked);
  });

  test("the kernel's output replaces the old, and later only what has changed", async () => {
    const cell = new Cell("", [output("untrusted")]);
    const { kernel } = await open(cell);
    const panel = output("panel");
    kernel.say(cells({ live: true }));
    kernel.say({ ...reply, outputs: [panel, output("one")] });
    expect([cell.trusted, cell.outputs.toJSON()]).toEqual([true, [panel, output("one")]]);
    kernel.say(cells({ version: 7 }));
    expect(kernel.requests.at(-1)).toEqual({ type: "outputs", request: "r", since: 5 });
    kernel.say({ ...reply, since: 5, version: 7, outputs: [null, output("two"), output("end")] });
    expect(cell.outputs.toJSON()).toEqual([panel, output("two"), output("end")]);
    expect(kernel.requests.at(-1)).toEqual({ type: "seen", request: "r", version: 7 });
  });

  test("a cell that the user has run again is left alone", async () => {
    const cell = new Cell("");
    const { kernel, links } = await open(cell);
    kernel.say(cells({ live: true }));
    links.current?.ranHere.add("cell");
    kernel.say({ ...reply, outputs: [output("old")] });
    expect(cell.outputs.toJSON()).toEqual([]);
  });
});

describe("the status bar", () => {
  test.each([
    ["running paused queued finished", 1],
    ["finished queued queued", 1],
    ["failed finished", 1],
  ])("of runs that are %s, follows number %d", (states, index) => {
    const runs = states.split(" ").map((each) => run({ state: each }));
    expect(runInFocus(state({ runs }))).toBe(runs[index]);
  });

  test("shows only with a cluster, and a run's name stays text", async () => {
    const { kernel, links } = await open();
    const item = find(createStatusItem(links, vi.fn()).node, "button");
    expect(item.hidden).toBe(true);
    const cluster = {
      address: "tcp://head:8786",
      user: "ana",
      is_ours: false,
      dashboard: "",
      has_bokeh: false,
      logs: null,
    };
    kernel.say(state({ cluster }));
    expect([item.hidden, item.textContent]).toEqual([false, "Cluster ready"]);
    kernel.say(state({ cluster, runs: [run({ name: MARKUP, progress: progress() })] }));
    expect(item.textContent).toBe(`${MARKUP} · epoch 3/10`);
    expectOnlyText(item);
  });
});
