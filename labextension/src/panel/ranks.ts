import { button, element, setText } from "../dom";
import { formatBytes, formatCompact } from "../format";
import type { Rank, Status } from "./protocol";

const HEADINGS = ["Rank", "Host", "Devices", "Memory", "Samples/s", ""];

class Row {
  readonly node: HTMLElement;
  private readonly cells = HEADINGS.slice(0, -1).map(() => element("div", { role: "cell" }));
  private readonly output: HTMLElement;

  constructor(rank: number, onOutput: () => void) {
    this.output = button(onOutput, "nbc-link", "Output");
    this.output.ariaLabel = `Output of rank ${rank}`;
    const last = element("div", { role: "cell" }, this.output);
    this.node = element("div", { role: "row", "data-rank": String(rank) }, ...this.cells, last);
  }

  update(rank: Rank, straggler: boolean, outputOpen: boolean): void {
    const speed = rank.samples_per_second === null ? "–" : formatCompact(rank.samples_per_second);
    const texts = [
      String(rank.rank),
      rank.host,
      rank.devices.join(", "),
      formatBytes(rank.memory_bytes),
      straggler ? `${speed} · straggler` : speed,
    ];
    this.cells.forEach((cell, index) => setText(cell, (cell.title = texts[index] ?? "")));
    this.node.classList.toggle("nbc-straggler", straggler);
    this.output.ariaExpanded = String(outputOpen);
  }
}

/** A row for each rank. Not a <table>, which JupyterLab restyles inside HTML output. */
export class RankTable {
  private readonly rows = new Map<number, Row>();
  private readonly head = element(
    "div",
    { role: "row" },
    ...HEADINGS.map((heading) => element("div", { role: "columnheader" }, heading)),
  );
  readonly node = element("div", { class: "nbc-ranks", role: "table", "aria-label": "Ranks" });

  constructor(private readonly onOutput: (rank: number) => void) {}

  update({ ranks, stragglers }: Status, outputRank: number | null): void {
    const nodes = ranks.map((status) => {
      const { rank } = status;
      const row = this.rows.get(rank) ?? new Row(rank, () => this.onOutput(rank));
      this.rows.set(rank, row);
      row.update(status, stragglers.includes(rank), rank === outputRank);
      return row.node;
    });
    // Putting rows back would drop the keyboard's focus, so do it only when the ranks change.
    if (nodes.some((node) => !node.parentNode) || nodes.length !== this.node.children.length - 1) {
      this.node.replaceChildren(this.head, ...nodes);
    }
  }
}
