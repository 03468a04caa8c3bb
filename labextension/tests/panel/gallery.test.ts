import { expect, test, vi } from "vitest";
import { Gallery } from "../../src/panel/media/gallery";
import type { Content, Listed } from "../../src/panel/media/protocol";
import { Preferences } from "../../src/panel/preferences";
import { expectOnlyText, find, findInput, MARKUP, texts, useFreshPage } from "../support";

useFreshPage();

function listed(title: string, numbers: number[]): Listed {
  return { series: title, kind: "text", title, numbers, steps: numbers.map((n) => 10 * n) };
}

function setUp(series = 1, preferences = new Preferences()) {
  const send = vi.fn();
  const gallery = new Gallery(send, preferences.media, new AbortController().signal);
  const { node } = gallery;
  document.body.append(node);
  let version = 0;
  const asked = () => send.mock.lastCall?.[0] as { id: string; number: number };
  const answer = (reply: object, bytes: number[] = []) =>
    gallery.receive(
      { type: "media", id: asked().id, ...reply } as Parameters<Gallery["receive"]>[0],
      new DataView(new Uint8Array([9, ...bytes]).buffer, 1),
    );
  const grow = () => gallery.update({ version: ++version, series, has_lost: false }, true);
  const list = (...each: Listed[]) => answer({ page: 0, size: 6, found: series, listed: each });
  const show = (content: Content, bytes: number[] = []) =>
    answer({ number: asked().number, step: 10 * asked().number, ...content }, bytes);
  const slide = (index: number) => {
    const slider = findInput(node, "[type=range]");
    slider.value = String(index);
    slider.dispatchEvent(new Event("input"));
  };
  grow();
  return { gallery, node, send, asked, answer, grow, list, show, slide };
}

test("a card follows the latest step until it is moved, and again from the right end", () => {
  const { node, asked, grow, list, show, slide } = setUp();
  const more = (...numbers: number[]) => {
    grow();
    vi.advanceTimersByTime(1000);
    list(listed("a", numbers));
  };
  list(listed("a", [1, 2]));
  show({ text: "two" });
  more(1, 2, 3);
  show({ text: "three" });
  expect(texts(node, ".nbc-text, .nbc-step")).toEqual(["three", "step 30"]);
  slide(0);
  show({ text: "one" });
  more(1, 3, 4);
  expect(texts(node, ".nbc-text, .nbc-step")).toEqual(["one", "step 10"]);
  expect(node.textContent).toContain("3 of 4 steps kept");
  slide(2);
  show({ text: "four" });
  more(1, 3, 5);
  expect(asked().number).toBe(5);
});

test("dragging asks for one step at a time, and ends on the last", () => {
  const { node, send, asked, list, show, slide } = setUp();
  list(listed("a", [1, 2, 3, 4, 5]));
  show({ text: "" });
  send.mockClear();
  [3, 2, 1, 0].forEach(slide);
  expect(send).toHaveBeenCalledOnce();
  show({ text: "four" });
  expect(texts(node, ".nbc-text, .nbc-step")).toEqual(["four", "step 40"]);
  expect(asked().number).toBe(1);
});

test("it waits when told to, asks again if no answer comes, and ignores another page's", () => {
  const { gallery, node, send, answer, list } = setUp();
  answer({ wait: 2 });
  vi.advanceTimersByTime(1900);
  expect(send).toHaveBeenCalledTimes(1);
  vi.advanceTimersByTime(200);
  expect(send).toHaveBeenCalledTimes(2);
  const page = { page: 0, size: 6, found: 1, listed: [listed("theirs", [1])] };
  gallery.receive({ type: "media", id: "other", ...page }, new DataView(new ArrayBuffer(0)));
  vi.advanceTimersByTime(10_000);
  expect(send).toHaveBeenCalledTimes(3);
  list(listed("ours", [1]));
  expect(texts(node, "figcaption span")).toEqual(["ours"]);
});

test("a closed gallery asks for nothing", () => {
  const { node, send, grow, list } = setUp();
  list();
  find(node, ".nbc-toggle").click();
  send.mockClear();
  grow();
  vi.advanceTimersByTime(5000);
  expect(send).not.toHaveBeenCalled();
  find(node, ".nbc-toggle").click();
  expect(send).toHaveBeenCalledOnce();
});

test("many series can be paged and filtered", () => {
  const { node, asked, list } = setUp(20);
  list();
  find(node, ".nbc-pager button:last-child").click();
  expect(asked()).toMatchObject({ filter: "", page: 1 });
  list();
  const filter = findInput(node, "[type=search]");
  filter.value = "bias";
  filter.dispatchEvent(new Event("input"));
  expect(asked()).toMatchObject({ filter: "bias", page: 0 });
});

test("a tag and a text stay text", () => {
  const { node, list, show } = setUp();
  list(listed(MARKUP, [1]));
  show({ text: MARKUP });
  expectOnlyText(node, 2);
});

test("each image takes its own bytes of the buffer", () => {
  const { node, list, show } = setUp();
  list(listed("a", [1]));
  const image = { mime: "image/png", width: 900, height: 8, is_reduced: true };
  show({ images: [1, 2].map((bytes) => ({ ...image, bytes })), total: 30 }, [97, 98, 255]);
  const sources = Array.from(node.querySelectorAll("img"), ({ src }) => src);
  expect(sources).toEqual(["a", "b\xff"].map((data) => `data:image/png;base64,${btoa(data)}`));
  expect(node.textContent).toContain("900 × 8, shown reduced · the first 2 of 30");
});

test("a narrow histogram's labels differ", () => {
  const { node, list, show } = setUp();
  list(listed("a", [1]));
  const range = { low: 1, high: 1.0002, smallest: 1, largest: 1.0002 };
  show({ histogram: { ...range, shares: [0.25, 0.75], first: null, count: 4 } });
  expect(texts(node, ".nbc-histogram span")).toEqual(["1", "1.0001", "1.0002"]);
});
