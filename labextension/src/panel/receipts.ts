export const CLICK_WAITS =
  "The kernel has not taken your click yet: it is busy with a cell. The click applies when " +
  "that ends. To stop training now, interrupt the kernel.";

const PATIENCE_MILLISECONDS = 700;

/** Knows when the kernel is slow to say that it has taken a click. */
export class Receipts {
  isOverdue = false;
  private timer: number | undefined;

  constructor(private readonly onChange: () => void) {}

  expect(): void {
    this.timer ??= window.setTimeout(() => this.set(true), PATIENCE_MILLISECONDS);
  }

  settle(): void {
    window.clearTimeout(this.timer);
    this.timer = undefined;
    this.set(false);
  }

  private set(isOverdue: boolean): void {
    if (isOverdue === this.isOverdue) return;
    this.isOverdue = isOverdue;
    this.onChange();
  }
}
