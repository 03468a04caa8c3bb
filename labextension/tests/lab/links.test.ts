/** What follows from a kernel's messages: notifications, restored panels and the status bar. */
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Signal } from "@lumino/signaling";
import { describe, expect, test, vi } from "vitest";
import { Links } from "../../src/lab/links";
import type { Run } from "../../src/lab/protocol";
import { createStatusItem, runInFocus } from "../../src/lab/statusbar";
import { expectOnlyText, find, MARKUP, progress, run, state } from "../support";
import { Cell, notebookOf } from "./notebook";

// JupyterLab's own packages need a browser to load.
const notify = vi.hoisted(() => ({ error: vi.fn(), success: vi.fn() }));
vi.mock("@jupyterlab/apputils", () => ({ Notification: notify }));
vi.mock("@jupyterlab/cells", () => ({ isCodeCellModel: (cell: object) => cell instanceof Cell }));
vi.mock("../../src/lab/icon", () => ({ clusterIcon: { element: () => "" } }));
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
  const output = (name: string, metadata = {}) => ({ data: { "text/plain": name }, metadata });
  const live = output("live", { nbcluster: { live_panel: "p" } });
  const panels = (final: boolean) => state({ panels: [{ id: "p", cell: "cell", final }] });
  const reply = { type: "output", panel: "p", cell: "cell" } as const;

  test.each([
    { name: "a live panel that was not saved", shown: [], finals: [false, false], asked: 1 },
    { name: "a live panel that was saved", shown: [live], finals: [false], asked: 0 },
    { name: "a live panel's picture", shown: [live], finals: [false, true, true], asked: 1 },
    { name: "a picture for a cleared cell", shown: [], finals: [true], asked: 0 },
  ])("$name is asked for $asked times", async ({ shown, finals, asked }) => {
    const { kernel } = await open(new Cell("", shown));
    for (const final of finals) kernel.say(panels(final));
    expect(kernel.requests).toEqual(Array(asked).fill({ type: "output", panel: "p" }));
  });

  test("a later run's panel, or a deleted cell's, is left to JupyterLab", async () => {
    const [later, deleted] = [await open(new Cell("")), await open()];
    later.kernel.say(state());
    for (const { kernel } of [later, deleted]) {
      kernel.say(panels(false));
      expect(kernel.requests).toEqual([]);
    }
  });

  test("the live panel replaces old output, and only then is the cell trusted", async () => {
    const cell = new Cell("", [output("untrusted")]);
    const { kernel } = await open(cell);
    kernel.say({ ...reply, final: true, ...output("picture") });
    expect([cell.trusted, cell.outputs.toJSON()]).toEqual([false, [output("untrusted")]]);
    kernel.say({ ...reply, final: false, ...live });
    expect([cell.trusted, cell.outputs.toJSON()]).toMatchObject([true, [live]]);
  });

  test("the picture takes the live panel's place, and the rest stays untrusted", async () => {
    const cell = new Cell("", [output("before"), live, output("after")]);
    const { kernel } = await open(cell);
    kernel.say({ ...reply, final: true, ...output("picture") });
    expect(cell.outputs.toJSON()).toMatchObject(
      ["before", "picture", "after"].map((name) => output(name)),
    );
    expect(cell.trusted).toBe(false);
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
    const cluster = { address: "tcp://head:8786", dashboard: "", logs: null };
    kernel.say(state({ cluster }));
    expect([item.hidden, item.textContent]).toEqual([false, "Cluster ready"]);
    kernel.say(state({ cluster, runs: [run({ name: MARKUP, progress: progress() })] }));
    expect(item.textContent).toBe(`${MARKUP} · epoch 3/10`);
    expectOnlyText(item);
  });
});
