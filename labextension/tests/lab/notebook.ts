/** A stand-in for what the extension uses of a notebook, its session and its kernel. */
import type { NotebookPanel } from "@jupyterlab/notebook";
import { Signal } from "@lumino/signaling";
import type { Message, Request } from "../../src/lab/protocol";

interface Output {
  data: object;
  metadata: object;
}

export class Cell {
  readonly type = "code";
  readonly id = "cell";
  trusted = false;
  executionCount: number | null = null;
  readonly sharedModel;
  readonly outputs;

  constructor(source: string, shown: Output[] = []) {
    this.sharedModel = { getSource: () => source };
    this.outputs = {
      get length() {
        return shown.length;
      },
      get: (index: number) => shown[index],
      add: (output: Output) => shown.push(output),
      set: (index: number, output: Output) => (shown[index] = output),
      clear: () => shown.splice(0),
      toJSON: () => [...shown],
    };
  }
}

class Kernel {
  readonly handleComms = true;
  readonly clientId = "this page";
  readonly requests: Request[] = [];
  readonly executed: string[] = [];
  readonly replies: object[] = [];
  private comm?: { send: (request: Request) => void; onMsg?: (message: object) => void };

  hasComm = () => Boolean(this.comm);
  createComm = () => (this.comm = { send: (request) => void this.requests.push(request) });

  requestExecute({ code }: { code: string }) {
    this.executed.push(code);
    return { done: Promise.resolve({ content: this.replies.shift() ?? { status: "ok" } }) };
  }

  say(data: Message): void {
    this.comm?.onMsg?.({ content: { data } });
  }
}

export function notebookOf(...cells: Cell[]) {
  const kernel = new Kernel();
  const session = {
    name: "mnist.ipynb",
    session: { kernel },
    kernelChanged: new Signal<object, void>({}),
    statusChanged: new Signal<object, string>({}),
    connectionStatusChanged: new Signal<object, string>({}),
  };
  const disposed = new Signal<object, void>({});
  const context = { sessionContext: session, model: { cells }, ready: Promise.resolve(), disposed };
  return { kernel, session, disposed, panel: { context } as unknown as NotebookPanel };
}
