/** The `%%cluster` line of a cell: adding it, removing it, and how it looks. */
import { type EditorState, RangeSet } from "@codemirror/state";
import { Decoration, EditorView } from "@codemirror/view";
import type { ICellModel } from "@jupyterlab/cells";

/** Blank lines, comments and other cell magics, such as %%time, may come first. */
const MAGIC = /^((?:[ \t]*(?:#.*)?\n|%%.*\n)*?)(%%cluster(?:[ \t].*)?)(\n|$)/;
const SEARCHED_CHARACTERS = 2000;

/** So that switching a cell off and on again keeps its flags. */
const removedLines = new WeakMap<ICellModel, string>();

export function hasMagic(cell: ICellModel): boolean {
  return MAGIC.test(cell.sharedModel.getSource());
}

/** Whether it would fail in a kernel that has not loaded nbcluster. */
export function needsLoading(cell: ICellModel): boolean {
  const source = cell.sharedModel.getSource();
  const loads = /load_ext(ension)?\W+nbcluster/.test(source);
  return cell.type === "code" && !loads && (MAGIC.test(source) || /^%cluster\b/m.test(source));
}

export function setMagic(cell: ICellModel, wanted: boolean): void {
  const [, before = "", line = "", end = ""] = MAGIC.exec(cell.sharedModel.getSource()) ?? [];
  if (wanted && !line) {
    cell.sharedModel.updateSource(0, 0, `${removedLines.get(cell) ?? "%%cluster"}\n`);
  } else if (line && !wanted) {
    removedLines.set(cell, line);
    cell.sharedModel.updateSource(before.length, before.length + line.length + end.length, "");
  }
}

/** Python's highlighter, which keeps the rest of the cell, would read the line as arithmetic. */
export const magicHighlighting = EditorView.decorations.compute(["doc"], ({ doc }: EditorState) => {
  const [, before = "", line = ""] = MAGIC.exec(doc.sliceString(0, SEARCHED_CHARACTERS)) ?? [];
  if (!line) return Decoration.none;
  return RangeSet.of(Decoration.line({ class: "nbc-magic-line" }).range(before.length));
});
