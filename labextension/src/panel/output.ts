import { element, setText } from "../dom";
import type { Preferences } from "./preferences";
import type { Send } from "./protocol";
import { throttle } from "./throttle";

/** One rank's or trial's output, fetched only while it is open. */
export class Output {
  readonly node = element("div", { class: "nbc-output", role: "region", tabindex: "0" });
  private shownRank: number | null = null;
  private shownCount = 0;
  private readonly refresh = throttle(() => this.request(), 1000);

  constructor(
    private readonly send: Send,
    private readonly preferences: Preferences,
    private readonly noun: "Rank" | "Trial" = "Rank",
  ) {}

  update(count: number, hasKernel = true): void {
    const rank = this.preferences.outputRank;
    this.node.hidden = rank === null;
    if (rank !== this.shownRank) {
      this.shownRank = rank;
      this.node.ariaLabel = `Output of ${this.noun.toLowerCase()} ${rank ?? ""}`;
      setText(this.node, hasKernel ? "Loading…" : "Only the kernel had this.");
      this.request();
    } else if (count !== this.shownCount) {
      this.refresh();
    }
    this.shownCount = count;
  }

  receive(rank: number, text: string): void {
    if (rank !== this.shownRank) return;
    const { scrollTop, scrollHeight, clientHeight } = this.node;
    setText(this.node, text || `${this.noun} ${rank} has printed nothing.`);
    if (scrollHeight - scrollTop - clientHeight < 8) this.node.scrollTop = this.node.scrollHeight;
  }

  private request(): void {
    if (this.shownRank !== null) this.send({ type: "logs", rank: this.shownRank });
  }
}
