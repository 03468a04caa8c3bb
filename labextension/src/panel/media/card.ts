import { button, element, setText } from "../../dom";
import { formatCount, formatValue, plural } from "../../format";
import type { Preferences } from "../preferences";
import { drawHistogram } from "./histogram";
import type { Listed, Picture, Step } from "./protocol";

const THINNED =
  "The panel keeps evenly spaced steps and the latest. A writer's own folder has them all.";

/** One series, at the step that its slider says. At the right end it follows the latest. */
export class Card {
  readonly node: HTMLElement;
  private readonly content = element("div", { class: "nbc-content" });
  private readonly facts = element("span");
  private readonly kept = element("span", { title: THINNED });
  private readonly slider = element("input", { type: "range", min: "0" });
  private readonly step = element("span", { class: "nbc-step", "aria-hidden": "true" });
  private readonly enlarge = button(() => this.toggleSize(), "nbc-link");
  /** The number whose answer is shown. */
  private answered: number | null = null;

  constructor(
    private listed: Listed,
    private readonly choices: Preferences["media"],
    onMove: () => void,
  ) {
    const { title, kind } = listed;
    this.slider.ariaLabel = `Step of ${title}`;
    this.node = element(
      "figure",
      { class: "nbc-chart nbc-card", "data-title": title, "data-kind": kind },
      element(
        "figcaption",
        {},
        element("span", { title }, element("bdi", {}, title)),
        this.enlarge,
      ),
      element("div", { class: "nbc-facts" }, this.facts, this.kept),
      this.content,
      element("div", { class: "nbc-slider" }, this.slider, this.step),
    );
    this.slider.addEventListener("input", () => {
      const { series, numbers } = this.listed;
      const number = numbers[this.slider.valueAsNumber];
      if (number === undefined || number === numbers.at(-1)) choices.pinned.delete(series);
      else choices.pinned.set(series, number);
      this.content.ariaBusy = String(this.question() !== null);
      this.update(this.listed);
      onMove();
    });
    this.update(listed);
  }

  update(listed: Listed): void {
    this.listed = listed;
    const { numbers, steps, series } = listed;
    const written = numbers.at(-1) ?? 0;
    const index = this.index();
    this.slider.max = String(numbers.length - 1);
    this.slider.value = String(index);
    this.slider.hidden = numbers.length < 2;
    this.slider.ariaValueText = `step ${formatCount(steps[index] ?? 0)}`;
    // While it follows, the label changes along with the content.
    if (this.answered === null || this.content.ariaBusy === "true") {
      setText(this.step, this.slider.ariaValueText);
    }
    const share = `${formatCount(numbers.length)} of ${formatCount(written)} steps kept`;
    setText(this.kept, numbers.length < written ? share : "");
    const isLarge = this.choices.enlarged.has(series);
    this.node.classList.toggle("nbc-large", isLarge);
    setText(this.enlarge, isLarge ? "Shrink" : "Enlarge");
  }

  /** What it needs from the kernel, if anything. */
  question(): { series: string; number: number } | null {
    const number = this.listed.numbers[this.index()];
    if (number === undefined || number === this.answered) return null;
    return { series: this.listed.series, number };
  }

  show(asked: number, step: Step, buffer: DataView): void {
    this.answered = asked;
    const [content, facts] = this.draw(step, buffer);
    this.content.replaceChildren(content);
    this.content.ariaBusy = "false";
    setText(this.facts, (this.facts.title = facts));
    setText(this.step, step.step === null ? "" : `step ${formatCount(step.step)}`);
  }

  /** Only the kernel has the other steps. */
  freeze(): void {
    this.slider.disabled = true;
  }

  private index(): number {
    const { numbers, series } = this.listed;
    const pinned = this.choices.pinned.get(series) ?? Infinity;
    return Math.max(
      numbers.findLastIndex((number) => number <= pinned),
      0,
    );
  }

  private toggleSize(): void {
    const { enlarged } = this.choices;
    if (!enlarged.delete(this.listed.series)) enlarged.add(this.listed.series);
    this.update(this.listed);
  }

  private draw(step: Step, buffer: DataView): [HTMLElement, string] {
    const { title, steps } = this.listed;
    if ("problem" in step) return [element("div", { class: "nbc-problem" }, step.problem), ""];
    if ("text" in step) {
      const attributes = { class: "nbc-text", role: "region", tabindex: "0", "aria-label": title };
      return [element("div", attributes, step.text), ""];
    }
    if ("histogram" in step) {
      const { count, smallest, largest, first } = step.histogram;
      const range = `${formatValue(smallest, 3)} to ${formatValue(largest, 3)}`;
      const outline = first ? ` · outline: step ${formatCount(steps[0] ?? 0)}` : "";
      return [drawHistogram(step.histogram), `${plural(count, "value")}, ${range}${outline}`];
    }
    return [drawImages(step.images, buffer, `${title} at step ${step.step}`), imageFacts(step)];
  }
}

function drawImages(images: Picture[], buffer: DataView, alt: string): HTMLElement {
  let offset = buffer.byteOffset;
  const nodes = images.map(({ mime, bytes, width }) => {
    const data = new Uint8Array(buffer.buffer, offset, bytes);
    offset += bytes;
    const text = Array.from(data, (byte) => String.fromCharCode(byte)).join("");
    const node = element("img", { alt, src: `data:${mime};base64,${btoa(text)}` });
    // Blown up, a small image should show its pixels and not a blur.
    node.classList.toggle("nbc-pixels", width < 200);
    return node;
  });
  const columns = images.length <= 3 ? images.length : Math.ceil(Math.sqrt(images.length));
  return element("div", { class: "nbc-images", style: `--nbc-columns: ${columns}` }, ...nodes);
}

function imageFacts({ images, total }: { images: Picture[]; total: number }): string {
  const [first] = images;
  if (!first) return "no images";
  const size = `${first.width} × ${first.height}${first.is_reduced ? ", shown reduced" : ""}`;
  return total > images.length ? `${size} · the first ${images.length} of ${total}` : size;
}
