/** Goes to the cell and line of a finding. */

import { CodeCell } from "@jupyterlab/cells";
import { ConsolePanel } from "@jupyterlab/console";
import { NotebookPanel } from "@jupyterlab/notebook";
import { Place } from "./protocol";

/** Resolves to false if the cell is no longer there. */
export async function goTo(panel: NotebookPanel | ConsolePanel, place: Place): Promise<boolean> {
  const cells = panel instanceof NotebookPanel ? panel.content.widgets : [...panel.console.cells];
  // The id survives a re-run, which changes the number.
  const cell =
    cells.find((each) => each.model.id === place.cell_id) ??
    cells.find((each) => {
      const isSame = each instanceof CodeCell && each.model.executionCount === place.cell;
      return isSame && each.model.sharedModel.getSource().includes(place.source);
    });
  if (!cell) {
    return false;
  }
  if (panel instanceof ConsolePanel) {
    cell.node.scrollIntoView({ block: "center" });
    return true;
  }
  cell.inputHidden = false;
  panel.content.deselectAll();
  panel.content.activeCellIndex = cells.indexOf(cell);
  await panel.content.scrollToCell(cell, "center");
  await cell.ready;
  panel.content.mode = "edit";
  const lines = cell.model.sharedModel.getSource().split("\n");
  const line = lines[place.line - 1]?.includes(place.source)
    ? place.line - 1
    : lines.findIndex((text) => text.includes(place.source));
  if (line >= 0) {
    cell.editor?.setCursorPosition({ line, column: lines[line]?.indexOf(place.source) ?? 0 });
  }
  cell.editor?.focus();
  return true;
}
