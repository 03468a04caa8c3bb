import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import {
  COMM_ID,
  COMM_TARGET,
  type Message,
  type PanelOutput,
  type Request,
  type State,
} from "./protocol";

/** Well within the kernel's lease on sending the workers' figures. */
const RENEW_MILLISECONDS = 30_000;

const DISCONNECTED: State = {
  type: "state",
  activity: "",
  error: "",
  cluster: null,
  workers: null,
  runs: [],
  panels: [],
};

/** One notebook's line to nbcluster in its kernel. It outlasts restarts and changes of kernel. */
export class Link {
  /** Carries the state before, or null if this is the first that the kernel has sent. */
  readonly changed = new Signal<this, State | null>(this);
  readonly outputArrived = new Signal<this, PanelOutput>(this);
  state = DISCONNECTED;
  private comm: Kernel.IComm | null = null;
  private heard = false;
  private restarting = false;
  private renewal: number | undefined;

  constructor(readonly context: NotebookPanel["context"]) {
    const session = context.sessionContext;
    session.kernelChanged.connect(() => this.reset());
    session.statusChanged.connect((_, status) => {
      if (["restarting", "autorestarting", "dead"].includes(status)) {
        this.restarting = true;
        this.reset();
      } else this.listen();
    });
    session.connectionStatusChanged.connect((_, status) => {
      if (status !== "connected") return;
      // The old kernel can still be heard between the start of a restart and the new socket.
      if (this.restarting) this.reset();
      this.restarting = false;
      this.greet();
    });
    context.disposed.connect(() => window.clearInterval(this.renewal));
    void context.ready.then(() => this.greet());
  }

  get hasKernel(): boolean {
    return Boolean(this.context.sessionContext.session?.kernel);
  }

  send(request: Request): void {
    this.listen();
    // An interface has no index signature, which the type of a comm's data asks for.
    if (this.comm && !this.comm.isDisposed) this.comm.send({ ...request });
  }

  /** Loads nbcluster first, if the notebook has not. */
  async connect(target = "", workers = ""): Promise<void> {
    const kernel = this.context.sessionContext.session?.kernel;
    if (!kernel) return;
    if (!this.heard) {
      this.show({ ...DISCONNECTED, activity: "Connecting" });
      const code = "get_ipython().extension_manager.load_extension('nbcluster')";
      const request = kernel.requestExecute({ code, silent: true, stop_on_error: false });
      const { content } = await request.done;
      if (content.status !== "ok") {
        const cause = content.status === "error" ? ` ${content.ename}: ${content.evalue}` : "";
        this.show({ ...DISCONNECTED, error: `This kernel could not load nbcluster.${cause}` });
        return;
      }
    }
    this.send({ type: "connect", target, workers });
    this.watch();
  }

  /** The kernel measures the workers only while someone looks. */
  showWorkers(inView: boolean): void {
    if (inView === (this.renewal !== undefined)) return;
    window.clearInterval(this.renewal);
    const renew = () => {
      if (this.heard) this.watch();
    };
    this.renewal = inView ? window.setInterval(renew, RENEW_MILLISECONDS) : undefined;
    renew();
  }

  private watch(): void {
    this.send({ type: "watch", workers: this.renewal !== undefined });
  }

  /** A kernel that has not loaded nbcluster logs a warning, so other notebooks are left alone. */
  private greet(): void {
    this.listen();
    const cells = Array.from(this.context.model.cells, (cell) => cell.sharedModel.getSource());
    if (this.heard || cells.some((source) => /nbcluster|%cluster/.test(source))) this.watch();
  }

  private listen(): void {
    const kernel = this.context.sessionContext.session?.kernel;
    if (!kernel?.handleComms || kernel.isDisposed || kernel.hasComm(COMM_ID)) return;
    this.comm = kernel.createComm(COMM_TARGET, COMM_ID);
    // JupyterLab 4.4 and later would start a subshell for it, in every notebook's kernel.
    Object.assign(this.comm, { commsOverSubshells: "disabled" });
    this.comm.onMsg = ({ content }) => this.receive(content.data as unknown as Message);
  }

  private receive(message: Message): void {
    if (message.type === "loaded") {
      this.watch();
    } else if (message.type === "output") {
      this.outputArrived.emit(message);
    } else {
      const first = !this.heard;
      const before = this.state;
      [this.state, this.heard] = [message, true];
      this.changed.emit(first ? null : before);
      // The kernel's thread may be heard before our greeting, or without one.
      if (first && this.renewal !== undefined) this.watch();
    }
  }

  private show(state: State): void {
    const before = this.state;
    this.state = state;
    this.changed.emit(before);
  }

  private reset(): void {
    this.heard = false;
    this.show(DISCONNECTED);
    this.listen();
  }
}
