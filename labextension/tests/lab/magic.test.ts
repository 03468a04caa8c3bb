import { EditorState, type RangeSet } from "@codemirror/state";
import { type Decoration, EditorView } from "@codemirror/view";
import type { ICellModel } from "@jupyterlab/cells";
import { expect, test } from "vitest";
import { hasMagic, magicHighlighting, setMagic } from "../../src/lab/magic";

function cellOf(source: string): ICellModel {
  const sharedModel = {
    getSource: () => source,
    updateSource(start: number, end: number, text: string) {
      source = source.slice(0, start) + text + source.slice(end);
    },
  };
  return { sharedModel } as ICellModel;
}

function highlightedLine(doc: string): number | null {
  const state = EditorState.create({ doc, extensions: magicHighlighting });
  const range = (state.facet(EditorView.decorations)[0] as RangeSet<Decoration>).iter();
  return range.value ? state.doc.lineAt(range.from).number : null;
}

test.each([
  ["%%cluster", 1, ""],
  ["%%cluster -n 2\nfit()", 1, "fit()"],
  ["\n \n%%cluster\t-n 2\nfit()", 3, "\n \nfit()"],
  ["%%time\n%%cluster\nfit()", 2, "%%time\nfit()"],
  ["# Train\n  # for long\n%%cluster\nfit()", 3, "# Train\n  # for long\nfit()"],
])("%j has the magic on line %d, and without it is %j", (source, line, rest) => {
  const cell = cellOf(source);
  expect(hasMagic(cell)).toBe(true);
  expect(highlightedLine(source)).toBe(line);
  setMagic(cell, true);
  expect(cell.sharedModel.getSource()).toBe(source);
  setMagic(cell, false);
  expect(cell.sharedModel.getSource()).toBe(rest);
});

test.each(["", "%cluster status", "%%clusters\nfit()", "x = 1\n%%cluster", "# %%cluster\nfit()"])(
  "%j has no magic, and gets one on top",
  (source) => {
    const cell = cellOf(source);
    expect(hasMagic(cell)).toBe(false);
    expect(highlightedLine(source)).toBeNull();
    setMagic(cell, false);
    setMagic(cell, true);
    expect(cell.sharedModel.getSource()).toBe(`%%cluster\n${source}`);
  },
);

test("switching off and on keeps a cell's flags, and gives them to no other cell", () => {
  const cells = [cellOf("%%cluster --name '$& {a}'\nfit()"), cellOf("fit()")];
  for (const wanted of [false, true]) for (const cell of cells) setMagic(cell, wanted);
  expect(cells.map((cell) => cell.sharedModel.getSource())).toEqual([
    "%%cluster --name '$& {a}'\nfit()",
    "%%cluster\nfit()",
  ]);
});
