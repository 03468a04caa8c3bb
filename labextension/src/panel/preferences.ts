import type { Appearance, Span } from "../chart/lines";

/** What the user chose. It outlives a view, since the view is replaced when the run ends. */
export class Preferences implements Appearance {
  smoothing = 0.6;
  logScale = false;
  readonly zooms = new Map<string, Span>();
  /** The rank whose output is open. */
  outputRank: number | null = null;
}
