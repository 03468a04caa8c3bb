/** What crosses between this frontend and nbcluster/notebook/panel. */
import type { Line, Point, Span } from "../chart/lines";
import type { Family, ForkRequest, InForce } from "./forks/protocol";
import type { Answer, MediaStatus, Question } from "./media/protocol";

export const PROTOCOL = 1;
/** A live panel's output has this type too, so that the extension can claim it from the widget. */
export const LIVE_MIME = "application/vnd.nbcluster.panel.v1+json";
/** The extension puts PROTOCOL under this name in the dataset of the page's body. */
export const EXTENSION_MARK = "nbclusterPanels";

export interface Progress {
  completed_epochs: number;
  epoch: number;
  epochs: number | null;
  step: number;
  steps: number | null;
  samples_per_second: number | null;
  seconds_left: number | null;
  learning_rate: number | null;
  global_batch?: number | null;
  split: (Record<"compute" | "input" | "network", number> & { knows_network?: boolean }) | null;
}

export type StepTime = NonNullable<Progress["split"]> & { slow_rank?: number };

export interface Rank {
  rank: number;
  host: string;
  devices: string[];
  memory_bytes: number;
  samples_per_second: number | null;
}

export interface Standing {
  name: string;
  state: string;
  progress: Progress | null;
  /** Its place in line, from 1, while it waits for workers. */
  queued?: { place: number; waiting: number } | null;
}

export interface Common {
  /** Its cell and its runs have ended, so the kernel's silence means nothing. */
  closed: boolean;
  /** The cell that gets back to the run from another kernel, or "" if it ends with this one. */
  rejoin: string;
}

export interface Status extends Standing, Common {
  ranks: Rank[];
  stragglers: number[];
  /** `progress.split`, with the wait for a slow rank apart. An earlier release sends neither. */
  step_time?: StepTime | null;
  advice?: string;
  marks: { label: string; epoch: number; batch: number }[];
  failure: string;
  refusal: string;
  /** What happened, while it recovers. */
  recovery: string;
  output_count: number;
  /** A kernel of an earlier release sends none of these. */
  prompt?: string;
  media?: MediaStatus | null;
  family?: Family | null;
}

export interface ComparedRun {
  name: string;
  state: string;
  epochs: number;
}

export interface Compared extends Common {
  runs: ComparedRun[];
}

export interface Trial {
  number: number;
  /** A run's, or "waiting", "skipped" or "pruned". */
  state: string;
  /** Its place in line, or why it failed. */
  note: string;
  /** Each value's text, and the number that it is, if any. */
  params: [string, number | null][];
  /** The metric's last value, and where that puts the trial; the best has place 0. */
  value: string;
  place: number;
  epochs: number;
  /** Null unless its curves are drawn. */
  color: number | null;
  can_stop: boolean;
  events: number;
}

export interface Sweep extends Common {
  name: string;
  state: string;
  tally: string;
  /** The share of its trials that have ended. */
  done: number;
  names: string[];
  metric: string;
  maximize: boolean;
  best: number | null;
  trials: Trial[];
  halted: boolean;
}

export interface ChartIndex {
  title: string;
  axis: "epoch" | "batch" | "step";
  /** `length` points were sent, out of `total`. */
  lines: (Omit<Line, "points"> & { length: number; total: number })[];
}

export interface Curves {
  charts: ChartIndex[];
  points: DataView;
  left_out: number;
}

export type Action = "pause" | "resume" | "step" | "stop";

export type Control =
  | { type: "control"; action: Action }
  /** Fields go as typed; an empty one is left as it was. */
  | { type: "set"; epochs: string; learning_rate: string };

export type Request =
  | Control
  | ForkRequest
  /** `number` is that of the curves that the page has. */
  | { type: "sync"; number: number }
  /** In a sweep, `rank` is a trial's number, here and in the reply. */
  | { type: "logs"; rank: number }
  | { type: "detail"; title: string; window: Span }
  | ({ type: "media"; id: string } & Question)
  | { type: "stop"; trial: number }
  | { type: "draw"; trial: number; on: boolean };

export type Reply =
  | Answer
  | InForce
  | { type: "logs"; rank: number; text: string }
  /** Its points come in the message's one buffer. */
  | { type: "detail"; window: Span; charts: ChartIndex[] };

export type Send = (request: Request) => void;

export interface Snapshot {
  type: "panel";
  kind: "run" | "sweep" | "comparison";
  status: Status | Sweep | Compared;
  /** Of the kernel's latest curves. They come along when new, with their points in the buffer. */
  number: number;
  curves: Omit<Curves, "points"> | null;
}

/** "taken" is the receipt for a click. */
export type PanelMessage = (Snapshot | Reply | { type: "taken" }) & { panel: string };

/** As far as this kernel goes: a detached run may go on without it. */
export function hasEnded(state: string): boolean {
  return ["finished", "stopped", "failed", "detached"].includes(state);
}

/** Each chart's lines, from a buffer of four little-endian doubles a point. */
export function unpack(charts: ChartIndex[], buffer: DataView): Line[][] {
  let offset = 0;
  const next = () => buffer.getFloat64(8 * offset++, true);
  const point = (): Point => ({ step: next(), value: next(), mean: next(), count: next() });
  return charts.map((chart) =>
    chart.lines.map(({ name, color, run, dashed, length }) => ({
      name,
      color,
      run,
      dashed,
      points: Array.from({ length }, point),
    })),
  );
}
