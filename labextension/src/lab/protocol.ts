/** What crosses between this extension and nbcluster/notebook/lab/sidebar.py. */
import type { IMimeBundle, OutputMetadata } from "@jupyterlab/nbformat";
import type { Control, Standing } from "../panel/protocol";

export const COMM_TARGET = "nbcluster";
export const COMM_ID = "nbcluster-sidebar";

export interface Worker {
  address: string;
  host: string;
  gpus: number;
  threads: number;
  run: string | null;
  /** These three are of the worker's whole machine. */
  cpu_percent: number;
  memory_used_bytes: number;
  memory_bytes: number;
}

export interface Run extends Standing {
  id: string;
  workers: number;
  is_trial: boolean;
  /** How long it took, once it has ended. */
  seconds: number | null;
  failure: string;
  refusal: string;
  /** Folders are relative to the notebook's, and null until they exist. */
  logs: string | null;
}

export interface State {
  type: "state";
  /** "Connecting", "Disconnecting" or "". */
  activity: string;
  error: string;
  cluster: { address: string; dashboard: string; logs: string | null } | null;
  /** Null unless they were asked for. */
  workers: Worker[] | null;
  /** Oldest first. */
  runs: Run[];
  panels: { id: string; cell: string; final: boolean }[];
}

export interface PanelOutput {
  type: "output";
  panel: string;
  cell: string;
  final: boolean;
  data: IMimeBundle;
  metadata: OutputMetadata;
}

export type Message = { type: "loaded" } | State | PanelOutput;

export type Request =
  | { type: "watch"; workers: boolean }
  /** Fields go as typed. */
  | { type: "connect"; target: string; workers: string }
  | { type: "disconnect" }
  | (Control & { run: string })
  | { type: "output"; panel: string };
