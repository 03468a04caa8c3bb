import { Chart } from "../chart/chart";
import type { Picking } from "../chart/picking";
import { type Line, type Span, withDetail } from "../chart/lines";
import { element, setText } from "../dom";
import { plural } from "../format";
import type { Preferences } from "./preferences";
import { type ChartIndex, type Curves, type Send, type Status, unpack } from "./protocol";
import { throttle } from "./throttle";

interface Entry {
  chart: Chart;
  index: ChartIndex;
  lines: Line[];
  /** Finer points for the zoomed stretch. */
  detail: Line[];
  requestDetail: () => void;
}

/** A run's charts, with the settings that they share. */
export class Board {
  readonly node: HTMLElement;
  /** Set while a run can be forked: takes a clicked epoch, and the run of the nearest line. */
  onEpoch: ((epoch: number, run?: string) => void) | null = null;
  private forkEpoch: number | null = null;
  private readonly grid = element("div", { class: "nbc-charts" });
  private readonly leftOut = element("div", { class: "nbc-muted" });
  private readonly entries = new Map<string, Entry>();
  private marks: Status["marks"] = [];

  constructor(
    private readonly send: Send,
    private readonly preferences: Preferences,
    private readonly signal: AbortSignal,
  ) {
    this.node = element("div", { class: "nbc-board" }, this.grid, this.leftOut);
  }

  setCurves({ charts, points, left_out }: Curves): void {
    const lines = unpack(charts, points);
    const ordered = charts.map((index, position) => {
      const entry = this.entries.get(index.title) ?? this.add(index);
      // Only a zoom that reaches past the old points can gain new ones.
      const zoom = this.preferences.zooms.get(index.title);
      if (zoom && (!entry.detail.length || entry.lines.some((line) => endsBefore(line, zoom)))) {
        entry.requestDetail();
      }
      entry.index = index;
      entry.lines = lines[position] ?? [];
      return entry.chart.node;
    });
    if (
      ordered.length !== this.grid.children.length ||
      ordered.some((node, at) => node !== this.grid.children[at])
    )
      this.grid.replaceChildren(...ordered);
    this.node.hidden = charts.length === 0;
    this.leftOut.hidden = left_out === 0;
    setText(this.leftOut, `${plural(left_out, "more chart")} in the run's TensorBoard files.`);
    this.draw();
  }

  setMarks(marks: Status["marks"]): void {
    if (JSON.stringify(marks) === JSON.stringify(this.marks)) return;
    this.marks = marks;
    this.draw();
  }

  setForkEpoch(epoch: number | null): void {
    this.forkEpoch = epoch;
    this.draw();
  }

  setDetail(window: Span, charts: ChartIndex[], points: DataView): void {
    const entry = charts[0] && this.entries.get(charts[0].title);
    if (!entry || String(this.preferences.zooms.get(entry.index.title)) !== String(window)) return;
    entry.detail = unpack(charts, points)[0] ?? [];
    this.drawChart(entry);
  }

  draw(): void {
    for (const entry of this.entries.values()) this.drawChart(entry);
  }

  private add(index: ChartIndex): Entry {
    const { title, axis } = index;
    const { zooms } = this.preferences;
    const onZoom = (zoom: Span | null) => {
      if (zoom) zooms.set(title, zoom);
      else zooms.delete(title);
      entry.detail = [];
      entry.requestDetail();
      this.drawChart(entry);
    };
    const requestDetail = () => {
      const window = zooms.get(title);
      const thinned = entry.index.lines.some((line) => line.length < line.total);
      if (window && thinned) this.send({ type: "detail", title, window });
    };
    const pick: Picking = {
      action: "fork",
      isOffered: () => axis === "epoch" && this.onEpoch !== null,
      onPick: (step, line) => this.onEpoch?.(step, line?.run ?? undefined),
    };
    const entry: Entry = {
      chart: new Chart({ title, unit: axis, onZoom, pick, signal: this.signal }),
      index,
      lines: [],
      detail: [],
      requestDetail: throttle(requestDetail, 500),
    };
    this.entries.set(title, entry);
    return entry;
  }

  private drawChart({ chart, index: { title, axis }, lines, detail }: Entry): void {
    const { smoothing, logScale, zooms, hiddenLines } = this.preferences;
    const drawn = lines
      .filter(({ name, run }) => !hiddenLines.has(run ?? name))
      .map((line) => ({
        ...line,
        points: withDetail(line.points, detail.find(({ name }) => name === line.name)?.points),
      }));
    chart.node.hidden = drawn.length === 0;
    if (drawn.length === 0) return;
    // Nothing relates the steps of the cell's own scalars to epochs or batches.
    const marks = axis === "step" ? [] : this.marks.map((m) => ({ step: m[axis], label: m.label }));
    const step = axis === "epoch" ? this.forkEpoch : null;
    if (step !== null && drawn.some(({ points }) => step <= (points.at(-1)?.step ?? 0))) {
      marks.push({ step, label: "fork here" });
    }
    chart.draw({
      lines: drawn,
      marks,
      zoom: zooms.get(title) ?? null,
      smoothing,
      logScale,
    });
  }
}

function endsBefore(line: Line, zoom: Span): boolean {
  return (line.points.at(-1)?.step ?? -Infinity) < zoom[1];
}
