import { button, element, icon } from "../dom";
import { formatValue } from "../format";
import type { Action, Control, Standing } from "./protocol";

export const ICONS: Record<Action, string> = {
  pause: "M3.5 2.5h3v11h-3zM9.5 2.5h3v11h-3z",
  resume: "M4 2.5 13 8l-9 5.5z",
  step: "M3 2.5 10.5 8 3 13.5zM11 2.5h2v11h-2z",
  stop: "M3 3h10v10H3z",
};

/** A setting that follows the run, except while the user is changing it. */
class Field {
  readonly input = element("input", { inputmode: "decimal", autocomplete: "off" });
  readonly node: HTMLElement;
  private current = "";

  constructor(label: string, name: string) {
    this.input.name = name;
    this.node = element("label", {}, label, this.input);
    this.input.addEventListener("input", () => (this.edited = true));
    this.input.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.take();
    });
  }

  /** An edit looks unlike a value that the run has. */
  private get edited(): boolean {
    return this.input.classList.contains("nbc-edited");
  }

  private set edited(edited: boolean) {
    this.input.classList.toggle("nbc-edited", edited);
    this.input.title = edited ? "Not applied yet. Enter applies it, and Escape drops it." : "";
  }

  follow(current: string): void {
    this.current = current;
    if (this.edited || this.input.value === current) return;
    // A schedule changes the rate on every step; typing must still replace a selected value.
    const selected = this.input.selectionStart !== this.input.selectionEnd;
    this.input.value = current;
    if (selected && document.activeElement === this.input) this.input.select();
  }

  /** The edit, or "" if there is none. The field goes back to following the run. */
  take(): string {
    const edit = this.edited ? this.input.value.trim() : "";
    this.edited = false;
    this.input.value = this.current;
    return edit;
  }
}

/** The buttons and fields that steer a run. */
export class Controls {
  readonly node: HTMLFieldSetElement;
  private readonly buttons: Record<Action, HTMLButtonElement>;
  private readonly epochs = new Field("Epochs", "epochs");
  private readonly rate = new Field("Learning rate", "learning_rate");

  constructor(send: (control: Control) => void) {
    const control = (action: Action, label: string, title: string) => {
      const click = () => send({ type: "control", action });
      const node = button(click, "nbc-button", icon(ICONS[action]), label);
      node.dataset.action = action;
      node.title = title;
      return node;
    };
    this.buttons = {
      pause: control("pause", "Pause", "Pause after this training step"),
      resume: control("resume", "Resume", "Go on training"),
      step: control("step", "Step", "Train to the end of one epoch, then pause"),
      stop: control("stop", "Stop", "End training and keep the model"),
    };
    const apply = () => {
      const [epochs, rate] = [this.epochs.take(), this.rate.take()];
      if (epochs || rate) send({ type: "set", epochs, learning_rate: rate });
    };
    // Not a <form>: inside a JupyterLab notebook, Enter does not submit one.
    const fields = element(
      "div",
      { class: "nbc-fields" },
      this.epochs.node,
      this.rate.node,
      button(apply, "nbc-button", "Apply"),
    );
    fields.addEventListener("keydown", (event) => {
      if (event.key === "Enter") apply();
    });
    this.node = element(
      "fieldset",
      { class: "nbc-controls", "aria-label": "Training controls" },
      ...Object.values(this.buttons),
      fields,
    );
    // Safari gives a button no focus, and the edit would be dropped before Apply is clicked.
    this.node.addEventListener("mousedown", (event) => {
      if (event.target instanceof Element && event.target.closest("button")) event.preventDefault();
    });
    this.node.addEventListener("focusout", ({ target, relatedTarget }) => {
      // The whole window may have lost the focus, and not the field.
      if (document.activeElement === target || this.node.contains(relatedTarget as Node)) return;
      for (const field of [this.epochs, this.rate]) field.take();
    });
  }

  update({ state, progress }: Standing): void {
    const { pause, resume } = this.buttons;
    const paused = state === "paused";
    const [shown, hidden] = paused ? [resume, pause] : [pause, resume];
    const hadFocus = document.activeElement === hidden;
    shown.hidden = false;
    if (hadFocus) shown.focus();
    hidden.hidden = true;
    this.epochs.follow(String(progress?.epochs ?? ""));
    const rate = progress?.learning_rate ?? null;
    this.rate.follow(rate === null ? "" : formatValue(rate));
  }
}
