import { expect, test, vi } from "vitest";
import { nearestLine } from "../../src/chart/picking";
import type { Board } from "../../src/panel/board";
import { Forks } from "../../src/panel/forks/forks";
import type { Family, Member } from "../../src/panel/forks/protocol";
import { Preferences } from "../../src/panel/preferences";
import { expectOnlyText, find, findInput, MARKUP, point, texts, useFreshPage } from "../support";

useFreshPage();

function member(id: string, changes: Partial<Member> = {}): Member {
  return {
    ...{ id, name: id, state: "running", progress: null, last_epoch: 5, origin: "", depth: 0 },
    ...{ color: 0, trouble: "", notice: "", can_pick: true, is_held: false, ...changes },
  };
}

function setUp(runs = [member("a")], preferences = new Preferences()) {
  const send = vi.fn();
  const board = { draw: vi.fn(), setForkEpoch: vi.fn() } as unknown as Board;
  const forks = new Forks(send, preferences, board);
  const { node, link } = forks;
  document.body.replaceChildren(link, node);
  const family = { own: "a", runs, picked: "a", holding: "", spared: null, problem: "" };
  const update = (changes: Partial<Family> = {}, isKnown = true) =>
    forks.update({ ...family, attempt: null, ...changes }, isKnown);
  const type = (name: string, value: string) => {
    const input = findInput(node, `[name=${name}]`);
    input.value = value;
    input.dispatchEvent(new Event("input"));
  };
  const press = (key: string) =>
    document.activeElement?.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  const inForce = (epoch: string, learning_rate: string) =>
    forks.receive({ type: "in_force", run: "a", epoch, epochs: "10", learning_rate });
  const sent = () => send.mock.lastCall?.[0] as { id: string };
  update();
  return { node, link, board, send, sent, update, type, press, inForce, preferences };
}

test("a clicked epoch shows the values in force, and only what is edited is sent", () => {
  const { node, board, sent, type, press, inForce } = setUp();
  board.onEpoch?.(3);
  expect(sent()).toEqual({ type: "in_force", run: "a", epoch: "3" });
  inForce("3", "0.5");
  inForce("4", "late");
  expect(document.activeElement).toBe(findInput(node, "[name=learning_rate]"));
  expect(findInput(node, "[name=learning_rate]").value).toBe("0.5");
  type("epochs", "20");
  board.onEpoch?.(2);
  inForce("2", "0.1");
  press("Enter");
  expect(sent()).toMatchObject({ type: "fork", epoch: "2", epochs: "20", learning_rate: "" });
});

test("an error shows in the form, which closes once the fork has begun", () => {
  const { node, link, send, sent, update, press } = setUp();
  link.focus();
  link.click();
  send.mockClear();
  press("Enter");
  press("Enter");
  expect(send).toHaveBeenCalledOnce();
  expect(sent()).toMatchObject({ epoch: "5" });
  update({ attempt: { id: "another page's", is_done: true, error: "" } });
  update({ attempt: { id: sent().id, is_done: true, error: MARKUP } });
  expectOnlyText(find(node, ".nbc-fork"));
  press("Enter");
  expect(texts(node, ".nbc-primary, .nbc-alert")).toEqual(["Starting…", ""]);
  update({ attempt: { id: sent().id, is_done: true, error: "" } });
  expect([node.querySelector(".nbc-fork"), document.activeElement]).toEqual([null, link]);
});

test("an open form outlives its view, and Escape drops it", () => {
  const { link, type, preferences } = setUp();
  link.click();
  type("learning_rate", "0.02");
  const { node, press } = setUp([member("a")], preferences);
  expect(findInput(node, "[name=learning_rate]").value).toBe("0.02");
  findInput(node).focus();
  press("Escape");
  expect([node.hidden, preferences.fork]).toEqual([true, null]);
});

test("nothing is offered before the first epoch, or without the kernel", () => {
  const { link, board, update } = setUp([member("a", { last_epoch: 0 })]);
  expect([link.hidden, board.onEpoch]).toEqual([true, null]);
  update({ runs: [member("a")] }, false);
  expect([link.hidden, board.onEpoch]).toEqual([true, null]);
});

test("a row stops, picks and hides its run, and its words stay text", () => {
  const fork = member("b", { name: MARKUP, origin: MARKUP, trouble: MARKUP, notice: MARKUP });
  const { node, sent, update, preferences } = setUp([member("a"), fork]);
  const row = find(node, "[role=row]:last-child");
  expectOnlyText(row, 4);
  find(row, "button").click();
  expect(sent()).toEqual({ type: "stop_run", run: "b" });
  findInput(row, "[type=radio]").click();
  expect(sent()).toEqual({ type: "pick", run: "b", overwrite: false });
  findInput(row, "[type=checkbox]").click();
  expect([...preferences.hiddenLines]).toEqual(["b"]);
  update({ spared: { run: "b", names: "model" } });
  find(node, ".nbc-note button").click();
  expect(sent()).toEqual({ type: "pick", run: "b", overwrite: true });
});

test("without the kernel, no row claims to be running or in the notebook", () => {
  const { node, update } = setUp([member("a", { state: "finished", is_held: true }), member("b")]);
  update({ holding: "The notebook has model from a." }, false);
  expect(texts(node, ".nbc-state")).toEqual(["finished", "unknown"]);
  expect(texts(node, ".nbc-holding, .nbc-held:not([hidden])")).toEqual([""]);
});

test("a click takes the nearest line that has the epoch, and the parent where they meet", () => {
  const lines = [
    { name: "parent", color: 0, points: [point(1, 5), point(2, 9)] },
    { name: "fork", color: 2, points: [point(1, 5), point(2, 3), point(3, 1)] },
  ];
  const at = (step: number, y: number) => nearestLine(lines, step, (v) => Math.abs(v - y))?.name;
  expect([at(1, 0), at(2, 8), at(2, 4), at(3, 9)]).toEqual(["parent", "parent", "fork", "fork"]);
});
