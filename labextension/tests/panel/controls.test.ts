import { expect, test, vi } from "vitest";
import { Controls } from "../../src/panel/controls";
import { find, findInput, progress, run, useFreshPage } from "../support";

useFreshPage();

function setUp() {
  const send = vi.fn();
  const controls = new Controls(send);
  const node = document.body.appendChild(controls.node);
  const update = (learning_rate: number, state = "running") =>
    controls.update(run({ state, progress: progress({ learning_rate }) }));
  update(0.01);
  return { send, node, update, rate: findInput(node, "[name=learning_rate]") };
}

function type(input: HTMLInputElement, text: string): void {
  input.value = text;
  input.dispatchEvent(new Event("input"));
}

function press(input: HTMLInputElement, key: string): void {
  input.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
}

test("an edit survives updates, and Enter sends it alone and as typed", () => {
  const { send, update, rate } = setUp();
  type(rate, " 1e-4x ");
  update(0.02);
  press(rate, "Enter");
  expect(send.mock.calls).toEqual([[{ type: "set", epochs: "", learning_rate: "1e-4x" }]]);
  expect(rate.value).toBe("0.02");
});

test("Escape drops an edit, and a blank one sends nothing", () => {
  const { send, rate } = setUp();
  type(rate, "5");
  press(rate, "Escape");
  expect(rate.value).toBe("0.01");
  press(rate, "Enter");
  type(rate, "  ");
  press(rate, "Enter");
  expect(send).not.toHaveBeenCalled();
});

test("a selected rate stays selected while a schedule changes it", () => {
  const { update, rate } = setUp();
  rate.focus();
  rate.select();
  update(0.00995);
  expect([rate.value, rate.selectionStart, rate.selectionEnd]).toEqual(["0.00995", 0, 7]);
});

test("Resume takes the place of Pause, and its focus", () => {
  const { send, node, update } = setUp();
  const pause = find(node, "[data-action=pause]");
  const resume = find(node, "[data-action=resume]");
  pause.focus();
  pause.click();
  expect(send.mock.calls).toEqual([[{ type: "control", action: "pause" }]]);
  update(0.01, "paused");
  expect([pause.hidden, resume.hidden]).toEqual([true, false]);
  expect(document.activeElement).toBe(resume);
});

test("an edit is marked until it is applied, and is dropped when the user goes elsewhere", () => {
  const { send, node, rate } = setUp();
  rate.focus();
  type(rate, "5");
  find(node, "[name=epochs]").focus();
  expect([rate.value, rate.className]).toEqual(["5", "nbc-edited"]);
  document.body.appendChild(document.createElement("input")).focus();
  expect([rate.value, rate.className]).toEqual(["0.01", ""]);
  expect(send).not.toHaveBeenCalled();
});
