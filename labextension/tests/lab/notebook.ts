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
      clear: () => shown.splice(0),
      toJSON: () => [...shown],
    };
  }
}

class Kernel {
  readonly handleComms = true;
  readonly requests: Request[] = [];
  readonly executed: string[] = [];
  reply: object = { status: "ok" };
  private comm?: { send: (request: Request) => void; onMsg?: (message: object) => void };

  hasComm = () => Boolean(this.comm);
  createComm = () => (this.comm = { send: (request) => void this.requests.push(request) });

  requestExecute({ code }: { code: string }) {
    this.executed.push(code);
    return { done: Promise.resolve({ content: this.reply }) };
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
