/** A canvas cannot use CSS variables, so the chart reads them. chart.css sets them. */

const LINE_COLORS = 8;

export const FONT_FAMILY = "system-ui, sans-serif";

export function lineColor(index: number): string {
  return `--nbc-line-${index % LINE_COLORS}`;
}

export function resolve(node: Element, variable: string): string {
  return getComputedStyle(node).getPropertyValue(variable).trim() || "#808080";
}

/** JupyterLab and VS Code both name their theme in attributes of the body. */
export function onThemeChange(callback: () => void, signal: AbortSignal): void {
  const observer = new MutationObserver(callback);
  observer.observe(document.body, {
    attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"],
  });
  signal.addEventListener("abort", () => observer.disconnect());
}
