import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { type PanelMessage, PROTOCOL } from "../panel/protocol";
import { Receipts } from "../panel/receipts";
import {
  COMM_ID,
  COMM_TARGET,
  type Message,
  type Outputs,
  type Request,
  type Said,
  type State,
} from "./protocol";

type Buffers = KernelMessage.IMessage["buffers"];

/** Well within the kernel's lease on sending the workers' figures. */
const RENEW_MILLISECONDS = 30_000;
const LOAD = "get_ipython().extension_manager.load_extension('nbcluster')";

const DISCONNECTED: State = {
  type: "state",
  protocol: PROTOCOL,
  activity: "",
  error: "",
  cluster: null,
  workers: null,
  runs: [],
  panels: [],
  cells: [],
};

/** One notebook's line to nbcluster in its kernel. It outlasts restarts and changes of kernel. */
export class Link {
  /** Carries the state before, or null if this is the first that the kernel has sent. */
  readonly changed = new Signal<this, State | null>(this);
  readonly kernelLost = new Signal<this, void>(this);
  readonly panelSpoke = new Signal<this, { message: PanelMessage; buffers: Buffers }>(this);
  readonly outputsArrived = new Signal<this, Outputs>(this);
  readonly said = new Signal<this, Said>(this);
  readonly receipts = new Receipts(() => this.show(this.state));
  /** The sidebar's form, as this notebook's user left it. */
  readonly typed = { target: "", workers: "" };
  /** The cells that this page has run. */
  readonly ranHere = new Set<string>();
  state = DISCONNECTED;
  isHeard = false;
  private comm: Kernel.IComm | null = null;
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
    return Boolean(this.kernel);
  }

  get clientId(): string | undefined {
    return this.kernel?.clientId;
  }

  private get kernel() {
    return this.context.sessionContext.session?.kernel;
  }

  send(request: Request): void {
    this.listen();
    if (!this.comm || this.comm.isDisposed) return;
    if (request.type !== "stop_any" && "run" in request) this.receipts.expect();
    // An interface has no index signature, which the type of a comm's data asks for.
    this.comm.send({ ...request });
  }

  /** Loads nbcluster, if the notebook has not. Returns why it could not, or "". */
  async load(): Promise<string> {
    while (!this.isHeard && this.kernel) {
      const request = this.kernel.requestExecute({
        code: LOAD,
        silent: true,
        stop_on_error: false,
      });
      const reply = await request.done.catch(() => null);
      if (!reply) return "The kernel has ended.";
      const { content } = reply;
      if (content.status === "ok") break;
      // Any other was aborted, as is all that waits behind a cell that fails.
      if (content.status === "error") {
        return `This kernel could not load nbcluster. ${content.ename}: ${content.evalue}`;
      }
    }
    return "";
  }

  async connect(): Promise<void> {
    if (!this.kernel) return;
    const [target, workers] = [this.typed.target.trim(), this.typed.workers.trim()];
    if (!this.isHeard) this.show({ ...DISCONNECTED, activity: "Connecting" });
    const error = await this.load();
    if (error) {
      this.show({ ...DISCONNECTED, error });
      return;
    }
    this.send({ type: "connect", target, workers });
    this.watch();
  }

  /** Anyone's run on this notebook's cluster. The answer is `said`. */
  async stopAny(run: string, with_sweep: boolean): Promise<void> {
    const text = this.kernel ? await this.load() : "This notebook has no kernel.";
    if (text) this.said.emit({ type: "said", text, is_error: true });
    else this.send({ type: "stop_any", run, with_sweep });
  }

  /** The kernel measures the workers only while someone looks. */
  showWorkers(inView: boolean): void {
    if (inView === (this.renewal !== undefined)) return;
    window.clearInterval(this.renewal);
    const renew = () => {
      if (this.isHeard) this.watch();
    };
    this.renewal = inView ? window.setInterval(renew, RENEW_MILLISECONDS) : undefined;
    renew();
  }

  private watch(): void {
    this.send({ type: "watch", protocol: PROTOCOL, workers: this.renewal !== undefined });
  }

  /** A kernel that has not loaded nbcluster logs a warning, so other notebooks are left alone. */
  private greet(): void {
    this.listen();
    const cells = Array.from(this.context.model.cells, (cell) => cell.sharedModel.getSource());
    if (this.isHeard || cells.some((source) => /nbcluster|%cluster/.test(source))) this.watch();
  }

  private listen(): void {
    const { kernel } = this;
    if (!kernel?.handleComms || kernel.isDisposed || kernel.hasComm(COMM_ID)) return;
    this.comm = kernel.createComm(COMM_TARGET, COMM_ID);
    // JupyterLab 4.4 and later would start a subshell for it, in every notebook's kernel.
    Object.assign(this.comm, { commsOverSubshells: "disabled" });
    this.comm.onMsg = ({ content, buffers }) =>
      this.receive(content.data as unknown as Message, buffers);
  }

  private receive(message: Message, buffers: Buffers): void {
    if ("panel" in message) this.panelSpoke.emit({ message, buffers });
    else if (message.type === "loaded") this.watch();
    else if (message.type === "taken") this.receipts.settle();
    else if (message.type === "outputs") this.outputsArrived.emit(message);
    else if (message.type === "said") this.said.emit(message);
    else {
      const [first, before] = [!this.isHeard, this.state];
      // A kernel with another release of nbcluster draws its panels as widgets.
      this.state = message.protocol === PROTOCOL ? message : { ...message, panels: [], cells: [] };
      this.isHeard = true;
      this.changed.emit(first ? null : before);
      // The kernel's thread may be heard before our greeting, or without one.
      if (first) this.watch();
    }
  }

  private show(state: State): void {
    const before = this.state;
    this.state = state;
    this.changed.emit(before);
  }

  private reset(): void {
    this.isHeard = false;
    this.receipts.settle();
    this.kernelLost.emit();
    this.show(DISCONNECTED);
    this.listen();
  }
}
