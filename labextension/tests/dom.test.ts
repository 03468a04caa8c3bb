import { expect, test } from "vitest";
import { element, setText } from "../src/dom";
import { expectOnlyText, MARKUP } from "./support";

test("markup in a child or an attribute stays text", () => {
  const node = element("div", { title: `">${MARKUP}` }, MARKUP);
  expectOnlyText(node);
  expect(node.title).toBe(`">${MARKUP}`);
});

test("equal text keeps its node, and so a selection in it", () => {
  const node = element("div", {}, "loss");
  const text = node.firstChild;
  setText(node, "loss");
  expect(node.firstChild).toBe(text);
  setText(node, MARKUP);
  expectOnlyText(node);
});
