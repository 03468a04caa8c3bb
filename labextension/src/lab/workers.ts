import { element, setText } from "../dom";
import { formatBytes, plural } from "../format";
import type { Worker } from "./protocol";
import type { Row } from "./rows";

const UNMEASURED = "To see GPU load, install nvidia-ml-py on this worker.";

class Meter {
  private readonly fill = element("div");
  private readonly text = element("span");
  private readonly bar: HTMLElement;
  readonly nodes: HTMLElement[];

  constructor(label: string, fullName = label) {
    this.bar = element(
      "div",
      { class: "nbc-bar", role: "meter", "aria-label": fullName },
      this.fill,
    );
    this.nodes = [element("span", {}, label), this.bar, this.text];
  }

  showPercent(percent: number | null): void {
    this.update(
      (percent ?? 0) / 100,
      percent === null ? "not reported" : `${Math.round(percent)}%`,
    );
  }

  showBytes(used: number | null, total: number | null): void {
    if (used === null || total === null) {
      this.update(0, "not reported");
      return;
    }
    this.update(used / total, `${formatBytes(used)} of ${formatBytes(total)}`);
  }

  private update(share: number, text: string): void {
    const percent = Math.round(100 * Math.min(share || 0, 1));
    this.fill.style.width = `${percent}%`;
    this.bar.ariaValueNow = String(percent);
    setText(this.text, text);
  }
}

export class WorkerRow implements Row<Worker> {
  private readonly name = element("span", { class: "nbc-name" });
  private readonly run = element("span", { class: "nbc-state" });
  private readonly facts = element("div", { class: "nbc-muted" });
  private readonly cpu = new Meter("CPU");
  private readonly memory = new Meter("Memory");
  private readonly gpus: [Meter, Meter][] = [];
  private readonly gpuMeters = element("div", { class: "nbc-meters" });
  private readonly unmeasured = element("div", { class: "nbc-muted" }, UNMEASURED);
  readonly node = element(
    "li",
    { class: "nbc-worker" },
    element("div", { class: "nbc-heading" }, this.name, this.run),
    this.facts,
    element(
      "div",
      { class: "nbc-meters", title: "Of the worker's whole machine" },
      ...this.cpu.nodes,
      ...this.memory.nodes,
    ),
    this.gpuMeters,
    this.unmeasured,
  );

  update(worker: Worker): void {
    const { address, host, threads, gpus, run, cpu_percent } = worker;
    const { memory_used_bytes: used, memory_bytes: total } = worker;
    this.node.dataset.state = run ? "running" : "idle";
    setText(this.name, (this.name.title = address.replace(/^\w+:\/\//, "")));
    setText(this.run, run ?? "idle");
    const devices = [plural(threads, "core"), gpus ? plural(gpus, "GPU") : "no GPU"];
    setText(this.facts, [...(address.includes(host) ? [] : [host]), ...devices].join(" · "));
    this.cpu.showPercent(cpu_percent);
    this.memory.showBytes(used, total);
    this.showGpus(worker.gpu_loads ?? []);
    this.unmeasured.hidden = !gpus || !this.gpuMeters.hidden;
  }

  private showGpus(loads: NonNullable<Worker["gpu_loads"]>): void {
    this.gpuMeters.hidden = loads.length === 0;
    loads.forEach(([percent, used, total], at) => {
      const name = loads.length > 1 ? `GPU ${at}` : "GPU";
      if (!this.gpus[at]) {
        const meters = (this.gpus[at] = [new Meter(name), new Meter("VRAM", `${name} memory`)]);
        this.gpuMeters.append(...meters.flatMap((meter) => meter.nodes));
      }
      this.gpus[at][0].showPercent(percent);
      this.gpus[at][1].showBytes(used, total);
    });
  }
}
