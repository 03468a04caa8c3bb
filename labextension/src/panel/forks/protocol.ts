/** What crosses between the panel's forks and nbcluster/notebook/panel/family.py. */
import type { Standing } from "../protocol";

export interface Member extends Standing {
  id: string;
  /** The last that it has completed, as the charts count. */
  last_epoch: number;
  /** For a fork: its parent and epoch, and what it has changed. */
  origin: string;
  depth: number;
  /** Null unless its curves are drawn. */
  color: number | null;
  /** Why it failed, or why a setting did not apply. */
  trouble: string;
  notice: string;
  can_pick: boolean;
  /** The notebook has results of it now. */
  is_held: boolean;
}

/** A run with its parents and its forks, in the order of their tree. */
export interface Family {
  own: string;
  runs: Member[];
  picked: string | null;
  /** Whose results the notebook has, and whose are to come. */
  holding: string;
  /** The names that the last pick left alone, because later cells had rebound them. */
  spared: { run: string; names: string } | null;
  problem: string;
  attempt: { id: string; is_done: boolean; error: string } | null;
}

/** As typed. An empty field leaves that as the parent has it. */
export interface Draft {
  run: string;
  epoch: string;
  epochs: string;
  learning_rate: string;
  name: string;
}

export type ForkRequest =
  | { type: "in_force"; run: string; epoch: string }
  | ({ type: "fork"; id: string } & Draft)
  | { type: "pick"; run: string; overwrite: boolean }
  | { type: "stop_run"; run: string };

export type InForce = { type: "in_force" } & Omit<Draft, "name">;
