/** What crosses between this extension and nbcluster/notebook/lab/sidebar.py. */
import type { IOutput } from "@jupyterlab/nbformat";
import type { Control, PanelMessage, Request as PanelRequest, Standing } from "../panel/protocol";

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
  /** Percent busy, bytes used and bytes in all, for each GPU. Empty if it cannot be measured. */
  gpu_loads?: [number | null, number | null, number | null][];
}

export interface Run extends Standing {
  id: string;
  workers: number;
  is_trial: boolean;
  /** How long it took, once it has ended. */
  seconds: number | null;
  failure: string;
  refusal: string;
  recovery: string;
  /** Once it is detached: the cell that gets back to it. */
  rejoin: string;
  /** Its user and cluster, if the notebook has since connected otherwise. */
  elsewhere: string;
  /** Folders are relative to the notebook's, and null until they exist. */
  logs: string | null;
}

export interface Cluster {
  address: string;
  user: string;
  /** This kernel started it, so its runs end with a disconnect. */
  is_ours: boolean;
  dashboard: string;
  has_bokeh: boolean;
  logs: string | null;
}

/** The latest execution of a cell that uses nbcluster. */
export interface Execution {
  cell: string;
  request: string;
  /** The connection that asked for it. */
  client: string;
  count: number | null;
  /** Of its outputs, and whether a page has shown that one. */
  version: number;
  seen: boolean;
  /** It has not ended, or its panel has not. */
  live: boolean;
}

export interface State {
  type: "state";
  protocol: number;
  /** "Connecting", "Disconnecting" or "". */
  activity: string;
  error: string;
  cluster: Cluster | null;
  /** Null unless they were asked for. */
  workers: Worker[] | null;
  /** Oldest first. */
  runs: Run[];
  panels: string[];
  cells: Execution[];
}

export interface Outputs {
  type: "outputs";
  request: string;
  count: number | null;
  since: number;
  version: number;
  /** Null stands for one that is as it was in the version `since`. */
  outputs: (IOutput | null)[];
}

export interface Said {
  type: "said";
  text: string;
  is_error: boolean;
}

export type Message =
  { type: "loaded" } | { type: "taken" } | State | Outputs | Said | PanelMessage;

export type Request =
  | { type: "watch"; protocol: number; workers: boolean }
  /** Fields go as typed. */
  | { type: "connect"; target: string; workers: string }
  | { type: "disconnect" }
  | (Control & { run: string })
  | { type: "stop_any"; run: string; with_sweep: boolean }
  | { type: "outputs"; request: string; since: number }
  | { type: "seen"; request: string; version: number }
  | (PanelRequest & { panel: string });
