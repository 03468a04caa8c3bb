/** Keeps the keyboard in a panel, whose view is built anew whenever its saved output changes. */
export class Focus {
  private last: HTMLElement | null = null;

  follow(panel: HTMLElement): void {
    panel.addEventListener("focusin", ({ target }) => {
      if (!(target instanceof HTMLElement)) return;
      // JupyterLab's bindings for `:focus` match the element itself, before the panel's own mark.
      target.dataset.lmSuppressShortcuts = "true";
      this.last = target;
    });
    // Some browsers also send this for an element that is being removed.
    panel.addEventListener("focusout", () =>
      window.setTimeout(() => {
        if (this.last?.isConnected && document.activeElement !== this.last) this.last = null;
      }),
    );
    const { last } = this;
    if (!last || last.isConnected || document.activeElement !== document.body) return;
    const alike = Array.from(panel.querySelectorAll<HTMLElement>(last.tagName));
    alike.find((each) => nameOf(each) === nameOf(last))?.focus({ preventScroll: true });
  }
}

function nameOf(node: HTMLElement): string {
  const chart = node.classList.contains("nbc-plot") && node.closest("figure")?.dataset.title;
  const name = node.getAttribute("aria-label") ?? node.getAttribute("name") ?? node.textContent;
  return `${node.closest(".nbc-fork") ? "fork" : ""} ${chart === false ? name : chart}`;
}
