import { expect, test, vi } from "vitest";
import { appearanceSettings } from "../../src/chart/settings";
import { Preferences } from "../../src/panel/preferences";
import { findInput } from "../support";

test("the user's choices carry over to the view that replaces this one", () => {
  const [preferences, redraw] = [new Preferences(), vi.fn()];
  const first = appearanceSettings(preferences, redraw);
  expect(first.textContent).toContain("0.00");
  findInput(first, "[type=range]").value = "0.6";
  findInput(first, "[type=checkbox]").checked = true;
  first.dispatchEvent(new Event("input"));
  expect(redraw).toHaveBeenCalledOnce();

  const second = appearanceSettings(preferences, redraw);
  expect(second.textContent).toContain("0.60");
  expect(findInput(second, "[type=range]").value).toBe("0.6");
  expect(findInput(second, "[type=checkbox]").checked).toBe(true);
});
