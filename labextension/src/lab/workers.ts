import { element, setText } from "../dom";
import { formatBytes, plural } from "../format";
import type { Worker } from "./protocol";
import type { Row } from "./rows";

class Meter {
  private readonly fill = element("div");
  private readonly text = element("span");
  private readonly bar: HTMLElement;
  readonly nodes: HTMLElement[];

  constructor(label: string) {
    this.bar = element("div", { class: "nbc-bar", role: "meter", "aria-label": label }, this.fill);
    this.nodes = [element("span", {}, label), this.bar, this.text];
  }

  update(share: number, text: string): void {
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
  );

  update(worker: Worker): void {
    const { address, host, threads, gpus, run, cpu_percent } = worker;
    const { memory_used_bytes: used, memory_bytes: total } = worker;
    this.node.dataset.state = run ? "running" : "idle";
    setText(this.name, (this.name.title = address.replace(/^\w+:\/\//, "")));
    setText(this.run, run ?? "idle");
    const devices = [plural(threads, "core"), gpus ? plural(gpus, "GPU") : "no GPU"];
    setText(this.facts, [...(address.includes(host) ? [] : [host]), ...devices].join(" · "));
    this.cpu.update(cpu_percent / 100, `${Math.round(cpu_percent)}%`);
    this.memory.update(used / total, `${formatBytes(used)} of ${formatBytes(total)}`);
  }
}
