import type { Appearance, Span } from "../chart/lines";
import type { OpenFork } from "./forks/form";

/** What the user chose. It outlives a view, since the view is replaced when the run ends. */
export class Preferences implements Appearance {
  // Off at first: a moving average lags far behind a curve of a few epochs.
  smoothing = 0;
  logScale = false;
  readonly zooms = new Map<string, Span>();
  /** The runs that are switched off: in a comparison by name, and among forks by id. */
  readonly hiddenLines = new Set<string>();
  /** The column by which a sweep's table is sorted. */
  order: { column: number; descending: boolean } = { column: 0, descending: false };
  /** The rank, or in a sweep the trial, whose output is open. */
  outputRank: number | null = null;
  fork: OpenFork | null = null;
  readonly media = {
    isOpen: true,
    filter: "",
    page: 0,
    /** By series: the number of the step that is shown, unless that is the latest. */
    pinned: new Map<string, number>(),
    enlarged: new Set<string>(),
  };
}
