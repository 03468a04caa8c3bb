import { expect, test, vi } from "vitest";
import { element } from "../../src/dom";
import { Focus } from "../../src/panel/focus";
import { findInput, useFreshPage } from "../support";

useFreshPage();

function mount(focus: Focus) {
  const inputs = ["a", "b"].map((name) => element("input", { name }));
  const panel = element("section", {}, ...inputs);
  document.body.replaceChildren(panel);
  focus.follow(panel);
  return findInput(panel, "[name=b]");
}

test("a new view takes over the focus, and its keys are not JupyterLab's", () => {
  const focus = new Focus();
  mount(focus).focus();
  const input = mount(focus);
  expect([document.activeElement, input.dataset.lmSuppressShortcuts]).toEqual([input, "true"]);
});

test("a focus that the user has taken elsewhere is not taken back", () => {
  const focus = new Focus();
  const input = mount(focus);
  input.focus();
  input.blur();
  vi.runAllTimers();
  mount(focus);
  expect(document.activeElement).toBe(document.body);
});
