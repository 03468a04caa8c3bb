import { element } from "../dom";
import type { Appearance } from "./lines";

/** The smoothing slider and the log-scale switch. They change `appearance` in place. */
export function appearanceSettings(appearance: Appearance, onChange: () => void): HTMLElement {
  const slider = element("input", {
    type: "range",
    min: "0",
    max: "0.99",
    step: "0.01",
    "aria-label": "Smoothing",
  });
  slider.valueAsNumber = appearance.smoothing;
  const weight = element("span", { "aria-hidden": "true" }, appearance.smoothing.toFixed(2));
  const logScale = element("input", { type: "checkbox" });
  logScale.checked = appearance.logScale;
  const node = element(
    "div",
    { class: "nbc-settings" },
    element("label", {}, "Smoothing", slider, weight),
    element("label", {}, logScale, "Log scale"),
    element("span", {}, "Drag to zoom"),
  );
  node.addEventListener("input", () => {
    appearance.smoothing = slider.valueAsNumber;
    appearance.logScale = logScale.checked;
    weight.textContent = appearance.smoothing.toFixed(2);
    onChange();
  });
  return node;
}
