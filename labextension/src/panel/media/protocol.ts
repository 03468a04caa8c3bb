/** What crosses between the gallery and nbcluster/notebook/panel/gallery.py. */

export interface MediaStatus {
  /** It goes up with each new step. */
  version: number;
  series: number;
  /** Whole series have been dropped to make room. */
  has_lost: boolean;
}

export interface Listed {
  series: string;
  kind: "image" | "histogram" | "text";
  title: string;
  /** Of each step that is kept: its place among all that were written, from 1, and its step. */
  numbers: number[];
  steps: number[];
}

export interface Page {
  page: number;
  size: number;
  found: number;
  listed: Listed[];
}

export interface Picture {
  mime: string;
  /** Its share of the message's one buffer. */
  bytes: number;
  width: number;
  height: number;
  is_reduced: boolean;
}

export interface Histogram {
  low: number;
  high: number;
  /** Each equal bin's share of the values, at this step and at the series' first. */
  shares: number[];
  first: number[] | null;
  count: number;
  smallest: number;
  largest: number;
}

export type Content =
  | { images: Picture[]; total: number }
  | { histogram: Histogram }
  | { text: string }
  | { problem: string };

export type Step = { number: number; step: number | null } & Content;

export type Question = { filter: string; page: number } | { series: string; number: number };

/** `wait` is in seconds: the page must ask again after them. */
export type Answer = { type: "media"; id: string } & (Page | Step | { wait: number });
