import { button, element, setText } from "../../dom";
import { formatCount } from "../../format";
import type { Preferences } from "../preferences";
import type { Send } from "../protocol";
import { throttle } from "../throttle";
import { Card } from "./card";
import type { Answer, MediaStatus, Page, Question } from "./protocol";

const REFRESH_MILLISECONDS = 1000;
/** A message may be lost, and then its answer never comes. */
const PATIENCE_MILLISECONDS = 10_000;
const LOST = "Some series no longer fit in memory. The run's TensorBoard files have them.";

/** A run's images, histograms and text. It asks for what is in view, one thing at a time. */
export class Gallery {
  readonly node: HTMLElement;
  private readonly toggle = button(() => this.toggleOpen(), "nbc-link nbc-toggle");
  private readonly filter = element("input", {
    type: "search",
    placeholder: "Filter by name or kind",
    "aria-label": "Filter by name or kind",
  });
  private readonly range = element("span", { role: "status" });
  private readonly previous = button(() => this.turn(-1), "nbc-button", "Previous");
  private readonly next = button(() => this.turn(1), "nbc-button", "Next");
  private readonly tools = element("div", { class: "nbc-controls nbc-pager" });
  private readonly grid = element("div", { class: "nbc-charts nbc-cards" });
  private readonly lost = element("div", { class: "nbc-muted" }, LOST);
  private cards = new Map<string, Card>();
  private status: MediaStatus | null = null;
  private lastPage = 0;
  /** The user has turned the page or typed, or else there are new steps. */
  private listing: "wanted" | "stale" | null = "wanted";
  private moved: Card | null = null;
  private asked: { id: string; question: Question } | null = null;
  private timer: number | undefined;
  private readonly refresh = throttle(() => {
    this.listing ??= "stale";
    this.ask();
  }, REFRESH_MILLISECONDS);

  constructor(
    private readonly send: Send,
    private readonly choices: Preferences["media"],
    private readonly signal: AbortSignal,
  ) {
    this.filter.value = choices.filter;
    this.filter.addEventListener("input", () => {
      choices.filter = this.filter.value;
      this.turn(-Infinity);
    });
    this.tools.append(this.filter, this.range, this.previous, this.next);
    this.tools.hidden = true;
    this.node = element(
      "div",
      { class: "nbc-gallery", role: "group", "aria-label": "Images, histograms and text" },
      element("div", { class: "nbc-footer" }, this.toggle, this.tools),
      ...[this.grid, this.lost],
    );
    signal.addEventListener("abort", () => window.clearTimeout(this.timer));
  }

  update(status: MediaStatus | null, hasKernel: boolean): void {
    const isNew = status?.version !== this.status?.version;
    this.status = status;
    this.node.hidden = !status;
    if (!status) return;
    setText(this.toggle, `Images, histograms and text (${formatCount(status.series)})`);
    this.toggle.ariaExpanded = String(this.choices.isOpen);
    this.grid.hidden = !this.choices.isOpen;
    this.lost.hidden = !status.has_lost;
    if (!hasKernel) {
      this.tools.hidden = true;
      this.cards.forEach((card) => card.freeze());
    } else if (isNew) this.refresh();
  }

  receive(answer: Answer, buffer: DataView): void {
    // Other pages get the same messages.
    if (answer.id !== this.asked?.id) return;
    if ("wait" in answer) {
      this.askAgainIn(1000 * answer.wait);
      return;
    }
    const { question } = this.asked;
    window.clearTimeout(this.timer);
    this.asked = null;
    if ("listed" in answer) {
      if (this.listing !== "wanted") this.showPage(answer);
    } else if ("series" in question) {
      this.cards.get(question.series)?.show(question.number, answer, buffer);
    }
    this.ask();
  }

  private toggleOpen(): void {
    this.choices.isOpen = !this.choices.isOpen;
    this.tools.hidden = true;
    this.update(this.status, true);
    this.turn(0);
  }

  private turn(by: number): void {
    if (by) this.choices.page = Math.max(0, Math.min(this.choices.page + by, this.lastPage));
    this.listing = "wanted";
    this.ask();
  }

  private ask(): void {
    if (this.asked || this.signal.aborted || !this.choices.isOpen) return;
    const question = this.nextQuestion();
    if (!question) return;
    this.asked = { id: Math.random().toString(36).slice(2), question };
    this.askAgainIn(PATIENCE_MILLISECONDS);
    this.send({ type: "media", id: this.asked.id, ...question });
  }

  /** What the user has just asked for comes first, and news last. */
  private nextQuestion(): Question | null {
    if (this.listing !== "wanted") {
      for (const card of [this.moved, ...this.cards.values()]) {
        const question = card?.question();
        if (question) return question;
      }
    }
    if (!this.listing) return null;
    this.listing = null;
    return { filter: this.choices.filter, page: this.choices.page };
  }

  private askAgainIn(milliseconds: number): void {
    window.clearTimeout(this.timer);
    this.timer = window.setTimeout(() => {
      if (this.asked && "page" in this.asked.question) this.listing = "wanted";
      this.asked = null;
      this.ask();
    }, milliseconds);
  }

  private showPage({ page, size, found, listed }: Page): void {
    this.choices.page = page;
    this.lastPage = Math.max(Math.ceil(found / size) - 1, 0);
    const old = this.cards;
    this.cards = new Map();
    for (const each of listed) {
      const card: Card =
        old.get(each.series) ?? new Card(each, this.choices, () => this.move(card));
      card.update(each);
      this.cards.set(each.series, card);
    }
    const nodes = Array.from(this.cards.values(), (card) => card.node);
    if (this.moved && !nodes.includes(this.moved.node)) this.moved = null;
    // A card that stays is not moved, since its slider may have the keyboard's focus.
    for (const card of old.values()) if (!nodes.includes(card.node)) card.node.remove();
    nodes.forEach((node, at) => {
      if (this.grid.children[at] !== node)
        this.grid.insertBefore(node, this.grid.children[at] ?? null);
    });
    const first = page * size;
    const range = `${first + 1}–${first + listed.length} of ${formatCount(found)}`;
    setText(this.range, found ? range : "Nothing matches.");
    // Not `disabled`, which would drop the keyboard's focus.
    this.previous.ariaDisabled = String(page === 0);
    this.next.ariaDisabled = String(page === this.lastPage);
    this.tools.hidden =
      !this.choices.isOpen || (!this.choices.filter && (this.status?.series ?? 0) <= size);
  }

  private move(card: Card): void {
    this.moved = card;
    this.ask();
  }
}
