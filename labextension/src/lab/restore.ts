/**
 * JupyterLab drops the output of a cell that was started before the page was loaded. So we take
 * such a cell's output from the kernel, which keeps it: what was missed, and what is still to come.
 */
import { type ICodeCellModel, isCodeCellModel } from "@jupyterlab/cells";
import type { IOutput } from "@jupyterlab/nbformat";
import { LIVE_MIME } from "../panel/protocol";
import type { Link } from "./link";
import type { Execution, Outputs } from "./protocol";

/** A request that got no answer in this time was lost with its socket. */
const RETRY_MILLISECONDS = 10_000;

interface Copy {
  version: number;
  /** As last put into the cell; null if this page has not written to it. */
  outputs: IOutput[] | null;
  askedAt: number;
}

export function restoreOutputs(link: Link): void {
  const copies = new Map<string, Copy>();

  function check(execution: Execution): void {
    const { request, version, live, seen } = execution;
    const cell = findCell(link, execution.cell);
    if (!cell) return;
    const isOurs = execution.client === link.clientId;
    // Jupyter delivers what this page runs, and with collaboration on, the server has the rest.
    if (!isOurs && (link.ranHere.has(cell.id) || link.context.model.collaborative)) return;
    const copy = copies.get(request) ?? {
      version: isUpToDate(cell, execution) ? version : 0,
      outputs: null,
      askedAt: -Infinity,
    };
    copies.set(request, copy);
    if (isOurs || copy.version >= version) {
      if (!live && !seen) link.send({ type: "seen", request, version });
    } else if (performance.now() - copy.askedAt > RETRY_MILLISECONDS) {
      copy.askedAt = performance.now();
      link.send({ type: "outputs", request, since: copy.outputs ? copy.version : 0 });
    }
  }

  function place({ request, version, count, outputs }: Outputs): void {
    const execution = link.state.cells.find((each) => each.request === request);
    const [copy, cell] = [copies.get(request), execution && findCell(link, execution.cell)];
    if (!execution || !copy || !cell || link.ranHere.has(cell.id) || version < copy.version) return;
    const whole = outputs.map((output, at) => output ?? copy.outputs?.[at]);
    // It answers another page, which knew more.
    if (!whole.every((output) => output !== undefined)) return;
    const kept = copy.outputs?.length ?? Infinity;
    if (kept !== cell.outputs.length || kept > whole.length) {
      // What is there is from an earlier execution. What replaces it is as trusted as any kernel's.
      cell.outputs.clear();
      cell.trusted = true;
    }
    whole.forEach((output, at) => {
      if (at >= cell.outputs.length) cell.outputs.add(output);
      else if (outputs[at]) cell.outputs.set(at, output);
    });
    cell.executionCount = count;
    Object.assign(copy, { version, outputs: whole, askedAt: -Infinity });
    check(execution);
  }

  link.changed.connect(() => {
    const { cells } = link.state;
    for (const request of copies.keys()) {
      if (!cells.some((each) => each.request === request)) copies.delete(request);
    }
    cells.forEach(check);
  });
  link.outputsArrived.connect((_, outputs) => {
    if (outputs.since <= (copies.get(outputs.request)?.version ?? 0)) place(outputs);
  });
}

/** Output that a page has shown to its end, and that is now missing, was cleared on purpose. */
function isUpToDate({ outputs, executionCount }: ICodeCellModel, execution: Execution): boolean {
  if (execution.live || !execution.seen) return false;
  const shown = Array.from({ length: outputs.length }, (_, at) => outputs.get(at));
  const hasLivePanel = shown.some(({ data }) => LIVE_MIME in data);
  return shown.length === 0 || (executionCount === execution.count && !hasLivePanel);
}

function findCell({ context }: Link, id: string): ICodeCellModel | undefined {
  return Array.from(context.model.cells)
    .filter(isCodeCellModel)
    .find((cell) => cell.id === id);
}
