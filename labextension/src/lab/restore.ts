/**
 * After a reload JupyterLab drops the output of a cell that was running. So we fetch its panel
 * ourselves: the live one if the notebook was saved without it, and the picture at the end.
 */
import { type ICodeCellModel, isCodeCellModel } from "@jupyterlab/cells";
import type { Link } from "./link";
import type { PanelOutput, State } from "./protocol";

export function restorePanels(link: Link, before: State | null): void {
  for (const { id, cell, final } of link.state.panels) {
    if (before?.panels.some((panel) => panel.id === id && panel.final === final)) continue;
    const model = findCell(link, cell);
    if (!model) continue;
    const isShown = indexOfLivePanel(model, id) >= 0;
    // Later than at first, a missing panel is one that the user cleared.
    if (final ? isShown : !isShown && !before) link.send({ type: "output", panel: id });
  }
}

export function placeOutput(link: Link, { panel, cell, final, data, metadata }: PanelOutput): void {
  const model = findCell(link, cell);
  if (!model) return;
  const output = { output_type: "display_data", data, metadata };
  const index = indexOfLivePanel(model, panel);
  if (index >= 0) {
    if (!final) return;
    const outputs = model.outputs.toJSON();
    model.outputs.clear();
    for (const each of outputs.with(index, output)) model.outputs.add(each);
  } else if (!final) {
    // What is there is from an earlier execution. What replaces it is as trusted as any kernel's.
    model.outputs.clear();
    model.trusted = true;
    model.outputs.add(output);
  }
}

function findCell({ context }: Link, id: string): ICodeCellModel | undefined {
  return Array.from(context.model.cells)
    .filter(isCodeCellModel)
    .find((cell) => cell.id === id);
}

function indexOfLivePanel({ outputs }: ICodeCellModel, panel: string): number {
  return Array.from({ length: outputs.length }, (_, index) => outputs.get(index)).findIndex(
    ({ metadata }) =>
      (metadata.nbcluster as { live_panel?: string } | undefined)?.live_panel === panel,
  );
}
