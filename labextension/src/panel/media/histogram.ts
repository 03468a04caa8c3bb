import { element, svg } from "../../dom";
import { formatValue } from "../../format";
import type { Histogram } from "./protocol";

/** Bars for the step that is shown, under the outline of the series' first step. */
export function drawHistogram({ low, high, shares, first, smallest, largest }: Histogram) {
  const tallest = Math.max(...shares, ...(first ?? []));
  const top = (share: number) => 100 - (98 * share) / tallest;
  const bars = shares.map((share, at) => `M${at + 0.06} 100V${top(share)}h0.88V100z`);
  const outline = (first ?? []).map((share, at) => `V${top(share)}H${at + 1}`);
  const plot = svg(
    "svg",
    {
      viewBox: `0 0 ${shares.length} 100`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Values from ${formatValue(smallest)} to ${formatValue(largest)}`,
    },
    svg("path", { class: "nbc-bars", d: bars.join("") }),
    svg("path", { class: "nbc-outline", d: first ? `M0 100${outline.join("")}V100` : "" }),
  );
  return element(
    "div",
    { class: "nbc-histogram" },
    plot,
    element("div", {}, ...axisLabels(low, high).map((label) => element("span", {}, label))),
  );
}

/** Both ends and the middle, with as many digits as tell them apart. */
function axisLabels(low: number, high: number): string[] {
  for (let digits = 3; ; digits++) {
    const labels = [low, (low + high) / 2, high].map((value) => formatValue(value, digits));
    if (new Set(labels).size === 3 || digits === 12) return labels;
  }
}
