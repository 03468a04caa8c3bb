import { element } from "../dom";
import { formatValue } from "../format";
import type { Line } from "./lines";
import { lineColor } from "./theme";

/** A line's name and value, and its smoothed value where that is given and differs. */
export function legendEntry(
  { color, name, dashed }: Omit<Line, "points">,
  value: number,
  smoothed = value,
) {
  const text = formatValue(value);
  const entry = element(
    "span",
    {
      class: dashed ? "nbc-entry nbc-dashed" : "nbc-entry",
      style: `--nbc-swatch: var(${lineColor(color)})`,
    },
    name && element("span", { title: name }, `${name}: `),
    element("b", Number.isFinite(value) ? {} : { class: "nbc-bad" }, text),
  );
  if (formatValue(smoothed) !== text) entry.append(` (smoothed ${formatValue(smoothed)})`);
  return entry;
}

/** Each line's latest value, and the key to the flags if there are any. */
export function legend(lines: Line[], logScale = false): HTMLElement[] {
  const entries = lines.flatMap((line) => {
    const last = line.points.at(-1);
    return last ? [legendEntry(line, last.value)] : [];
  });
  const values = lines.flatMap((line) => line.points).map(({ value }) => value);
  const odd = values.filter((value) => !Number.isFinite(value));
  const kinds = [...new Set(odd.map((value) => formatValue(value)))].join(", ");
  const flags = kinds ? [`▲ ${kinds}`] : [];
  if (logScale && values.some((value) => Number.isFinite(value) && value <= 0)) {
    flags.push("▼ 0 or less, off the log scale");
  }
  return [...entries, ...flags.map((flag) => element("span", { class: "nbc-bad" }, flag))];
}
