import uPlot from "uplot";
import { button, element } from "../dom";
import { formatCount } from "../format";
import { height, linearTicks, logTicks, padded, stepLabels, valueLabels } from "./axes";
import { legend, legendEntry } from "./legend";
import { type Appearance, type Line, type Mark, type Span, nearest, smooth } from "./lines";
import { drawOverlay } from "./overlay";
import { type Picking, listenForPicks } from "./picking";
import { FONT_FAMILY, lineColor, onThemeChange, resolve } from "./theme";

const HEIGHT = 170;
const MARK_REACH_PIXELS = 8;
const TOOLTIP_GAP = 10;
const KEYS = "Arrow keys read values, plus and minus zoom, 0 resets.";

export interface ChartOptions {
  title: string;
  /** What the horizontal axis counts. */
  unit: string;
  /** The owner keeps the zoom, and passes it back to `draw`. */
  onZoom: (zoom: Span | null) => void;
  pick: Picking;
  signal: AbortSignal;
}

export interface Scene extends Appearance {
  lines: Line[];
  marks: Mark[];
  zoom: Span | null;
}

/** Any number of named lines over a shared axis of steps. */
export class Chart {
  readonly node: HTMLElement;
  private readonly area: HTMLElement;
  private readonly legend = element("div", { class: "nbc-legend" });
  private readonly tooltip = element("div", { class: "nbc-tooltip", role: "status", hidden: "" });
  private readonly reset = button(() => this.options.onZoom(null), "nbc-link", "Reset zoom");
  private plot: uPlot | null = null;
  private scene: Scene = { lines: [], marks: [], zoom: null, smoothing: 0, logScale: false };
  private smoothed: number[][] = [];

  constructor(private readonly options: ChartOptions) {
    const { title, pick, signal } = options;
    this.area = element(
      "div",
      { class: "nbc-plot", tabindex: "0", role: "group", "aria-label": `${title} chart. ${KEYS}` },
      this.tooltip,
    );
    this.area.style.height = `${HEIGHT}px`;
    this.node = element(
      "figure",
      { class: "nbc-chart", "data-title": title },
      element("figcaption", {}, element("span", { title }, title), this.reset),
      this.legend,
      this.area,
    );
    this.area.addEventListener("keydown", (event) => this.onKey(event));
    this.area.addEventListener("dblclick", () => options.onZoom(null));
    listenForPicks(this.area, pick, () => ({ plot: this.plot, scene: this.scene }));
    this.area.addEventListener("focus", () => {
      const enter = pick.isOffered() ? ` Press Enter to ${pick.action} at the cursor.` : "";
      this.area.ariaLabel = `${title} chart. ${KEYS}${enter}`;
    });
    this.area.addEventListener("blur", () => this.plot?.setCursor({ left: -10, top: -10 }));

    const resizes = new ResizeObserver(() => {
      if (this.area.clientWidth) this.plot?.setSize(this.size());
    });
    resizes.observe(this.area);
    onThemeChange(() => this.plot?.redraw(false), signal);
    signal.addEventListener("abort", () => {
      resizes.disconnect();
      this.plot?.destroy();
    });
  }

  draw(scene: Scene): void {
    const sameLines = colorsOf(scene) === colorsOf(this.scene);
    this.scene = scene;
    this.smoothed = scene.lines.map((line) => smooth(line.points, scene.smoothing));
    // Each line is two series: its values, faint when smoothed, and its moving average.
    const data = uPlot.join(
      scene.lines.map(({ points }, index) => [
        points.map(({ step }) => step),
        points.map(({ value }) => height(value, scene.logScale)),
        (this.smoothed[index] ?? []).map((value) => height(value, scene.logScale)),
      ]),
    );
    if (this.plot && sameLines) {
      this.plot.setData(data);
    } else {
      this.plot?.destroy();
      this.plot = new uPlot(this.plotOptions(), data, this.area);
    }
    this.legend.replaceChildren(...legend(scene.lines, scene.logScale));
    this.reset.hidden = !scene.zoom;
  }

  private size() {
    return { width: this.area.clientWidth || 300, height: HEIGHT };
  }

  private plotOptions(): uPlot.Options {
    const color = (variable: string) => () => resolve(this.node, variable);
    const axis: uPlot.Axis = {
      stroke: color("--nbc-muted"),
      font: `10px ${FONT_FAMILY}`,
      grid: { stroke: color("--nbc-grid"), width: 1 },
      ticks: { show: false },
      gap: 4,
      // uPlot draws no axis unless one of these gaps is wide enough; `splits` picks the real ticks.
      incrs: [1e305],
    };
    const lineSeries = (line: Line): uPlot.Series[] => {
      const stroke = color(lineColor(line.color));
      const dash = line.dashed ? [4 * devicePixelRatio, 3 * devicePixelRatio] : [];
      return [
        { stroke, dash, alpha: 0.25, width: 1, points: { show: false } },
        { stroke, dash, width: 1.5, points: { size: 4.5, space: 14, fill: stroke } },
      ];
    };
    return {
      ...this.size(),
      padding: [16, 16, 0, 0],
      legend: { show: false },
      series: [{}, ...this.scene.lines.flatMap(lineSeries)],
      scales: {
        x: { time: false, range: () => this.scene.zoom ?? this.extent() },
        y: { range: (_, low, high) => padded(low, high, this.scene.logScale) },
      },
      axes: [
        {
          ...axis,
          size: 22,
          splits: (plot, _, low, high) => linearTicks([low, high], plot.width / 55, 1),
          values: (_, ticks) => stepLabels(ticks),
        },
        {
          ...axis,
          size: (_, labels: string[] | null) =>
            14 + 6 * Math.max(3, ...(labels ?? []).map((label) => label.length)),
          splits: (_, __, low, high) =>
            (this.scene.logScale ? logTicks : linearTicks)([low, high], 6),
          values: (_, ticks) => valueLabels(ticks, this.scene.logScale),
        },
      ],
      cursor: {
        y: false,
        drag: { setScale: false, dist: 4 },
        bind: { dblclick: () => null },
        points: { size: (_, series) => (series % 2 ? 0 : 7), width: 0 },
      },
      hooks: {
        draw: [(plot) => drawOverlay(plot, this.scene)],
        setCursor: [(plot) => this.showValues(plot)],
        setSelect: [(plot) => this.zoomToSelection(plot)],
      },
    };
  }

  private extent(): Span {
    const { lines, marks } = this.scene;
    const ends = [...lines.flatMap(({ points }) => [points[0], points.at(-1)]), ...marks];
    const steps = ends.flatMap((end) => (end ? [end.step] : []));
    if (steps.length === 0) return [0, 1];
    const [low, high] = [Math.min(...steps), Math.max(...steps)];
    return low < high ? [low, high] : [low - 1, high + 1];
  }

  private showValues(plot: uPlot): void {
    const left = plot.cursor.left ?? -1;
    const step = left < 0 ? undefined : plot.data[0][plot.posToIdx(left)];
    this.tooltip.hidden = step === undefined;
    if (step === undefined) return;
    const values = this.scene.lines.flatMap((line, at) => {
      const index = nearest(line.points, step);
      const point = line.points[index];
      // A fork has no value before it begins.
      if (!point || (line.run && index === 0 && point.step > step)) return [];
      const entry = legendEntry(line, point.value, this.smoothed[at]?.[index]);
      if (point.step !== step) entry.append(` (${this.options.unit} ${formatCount(point.step)})`);
      return [entry];
    });
    const marks = this.scene.marks
      .filter((mark) => Math.abs(plot.valToPos(mark.step, "x") - left) <= MARK_REACH_PIXELS)
      .map((mark) => element("i", {}, mark.label));
    const heading = element("b", {}, `${this.options.unit} ${formatCount(step)}`);
    const { pick } = this.options;
    const hint = element("span", { class: "nbc-hint" }, `Click or Enter: ${pick.action} here`);
    this.tooltip.replaceChildren(heading, ...values, ...marks, pick.isOffered() ? hint : "");
    this.placeTooltip(plot.over.offsetLeft + plot.valToPos(step, "x"));
  }

  /** On the wider side of the points at `x`, and no wider than that side. */
  private placeTooltip(x: number): void {
    const width = this.area.clientWidth;
    const isLeft = x > width / 2;
    const room = (isLeft ? x : width - x) - TOOLTIP_GAP;
    const { style } = this.tooltip;
    style.left = isLeft ? "auto" : `${x + TOOLTIP_GAP}px`;
    style.right = isLeft ? `${width - x + TOOLTIP_GAP}px` : "auto";
    style.maxWidth = `${room - 2}px`;
  }

  private zoomToSelection(plot: uPlot): void {
    const { left, width } = plot.select;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    if (width > 0) this.zoomTo(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
  }

  private zoomTo(low: number, high: number): void {
    const [first, last] = this.extent();
    const zoom: Span = [Math.max(Math.floor(low), first), Math.min(Math.ceil(high), last)];
    if (zoom[0] < zoom[1]) this.options.onZoom(zoom[0] > first || zoom[1] < last ? zoom : null);
  }

  private onKey(event: KeyboardEvent): void {
    const plot = this.plot;
    if (!plot || event.ctrlKey || event.metaKey || event.altKey) return;
    const [low, high] = this.scene.zoom ?? this.extent();
    const steps = Array.from(plot.data[0]).filter((step) => step >= low && step <= high);
    const left = plot.cursor.left ?? -1;
    const current = left < 0 ? undefined : plot.data[0][plot.posToIdx(left)];
    const move = (by: number) => {
      const index = current === undefined ? Infinity : steps.indexOf(current) + by;
      const step = steps[Math.max(0, Math.min(index, steps.length - 1))] ?? high;
      plot.setCursor({ left: plot.valToPos(step, "x"), top: 1 });
    };
    const scale = (by: number) => {
      const centre = current ?? (low + high) / 2;
      this.zoomTo(centre - (centre - low) * by, centre + (high - centre) * by);
    };
    const stride = event.shiftKey ? 20 : 1;
    const action = {
      ArrowLeft: () => move(-stride),
      ArrowRight: () => move(stride),
      "+": () => scale(0.5),
      "=": () => scale(0.5),
      "-": () => scale(2),
      "0": () => this.options.onZoom(null),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}

function colorsOf({ lines }: Scene): string {
  return lines.map((line) => [line.color, line.dashed]).join();
}
