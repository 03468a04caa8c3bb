import { expect, test, vi } from "vitest";
import type { Rank, Status } from "../../src/panel/protocol";
import { RankTable } from "../../src/panel/ranks";
import { expectOnlyText, find, MARKUP, texts, useFreshPage } from "../support";

useFreshPage();

function status(changes: Partial<Rank>[], stragglers: number[] = []): Status {
  const plain = { host: "head", devices: ["CPU"], memory_bytes: 5e8, samples_per_second: null };
  const ranks = changes.map((each, rank): Rank => ({ rank, ...plain, ...each }));
  return { ranks, stragglers } as Status;
}

test("a straggler is named in words, and a host stays text", () => {
  const table = new RankTable(vi.fn());
  table.update(status([{ host: MARKUP }, { samples_per_second: 0 }], [1]), null);
  expect(texts(table.node, "[role=cell]:nth-child(5)")).toEqual(["–", "0 · straggler"]);
  expectOnlyText(table.node);
});

test("ranks leave and come back with the gang, and other updates keep the focus", () => {
  const table = new RankTable(vi.fn());
  document.body.append(table.node);
  for (const size of [3, 1, 2]) {
    table.update(status(Array<Partial<Rank>>(size).fill({})), null);
    expect(texts(table.node, "[role=cell]:first-child")).toEqual(["0", "1", "2"].slice(0, size));
  }
  const button = find(table.node, "[data-rank='1'] button");
  button.focus();
  table.update(status([{}, { samples_per_second: 9 }]), 1);
  expect(document.activeElement).toBe(button);
  expect(button.getAttribute("aria-expanded")).toBe("true");
});
