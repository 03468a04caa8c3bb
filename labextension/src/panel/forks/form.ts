import { button, element, setText } from "../../dom";
import type { Send } from "../protocol";
import type { Draft, Family, InForce } from "./protocol";

const SETTINGS = ["epochs", "learning_rate"] as const;

/** An open form. It outlives a view, as the parent may end while the user types. */
export interface OpenFork {
  draft: Draft;
  /** The id of its request, once that is sent. */
  attempt: string | null;
}

/** Asks for what a fork is to change. Only a field that the user has edited is sent. */
export class ForkForm {
  readonly node: HTMLElement;
  private readonly parent = element("select", { "aria-label": "Run to fork" });
  private readonly inputs = {
    epoch: field("epoch", ""),
    epochs: field("epochs", "as before"),
    learning_rate: field("learning_rate", "as before"),
    name: field("name", "optional"),
  };
  private readonly start = button(() => this.submit(), "nbc-button nbc-primary");
  private readonly error = element("div", { class: "nbc-note nbc-alert", role: "alert" });
  private readonly inForce = { epochs: "", learning_rate: "" };
  private isSending = false;

  constructor(
    private readonly open: OpenFork,
    private readonly send: Send,
    private readonly events: { onMove: () => void; onClose: () => void },
  ) {
    const { epoch, epochs, learning_rate, name } = this.inputs;
    name.inputMode = "text";
    // Not a <form>: inside a JupyterLab notebook, Enter does not submit one.
    this.node = element(
      "div",
      { class: "nbc-fork", role: "group", "aria-label": "New fork" },
      element(
        "div",
        { class: "nbc-controls" },
        element("span", {}, element("b", {}, "Fork"), this.parent),
        element("label", {}, "after epoch", epoch),
        element("label", {}, "Learning rate", learning_rate),
        element("label", { title: "Its total, with those that it shares" }, "Epochs", epochs),
        element("label", {}, "Name", name),
        element("span", {}, this.start, button(events.onClose, "nbc-button", "Cancel")),
      ),
      this.error,
    );
    this.node.addEventListener("keydown", ({ key, target }) => {
      if (key === "Escape") events.onClose();
      else if (key === "Enter" && target instanceof HTMLInputElement) this.submit();
    });
    this.parent.addEventListener("change", () => this.moveTo(this.parent.value, open.draft.epoch));
    epoch.addEventListener("input", () => this.moveTo(open.draft.run, epoch.value.trim()));
    name.addEventListener("input", () => (open.draft.name = name.value.trim()));
    name.value = open.draft.name;
    for (const setting of SETTINGS) {
      const input = this.inputs[setting];
      input.value = open.draft[setting];
      input.addEventListener("input", () => {
        const typed = input.value.trim();
        open.draft[setting] = typed === this.inForce[setting] ? "" : typed;
        input.classList.toggle("nbc-edited", open.draft[setting] !== "");
      });
    }
  }

  /** To another run or epoch. What the user has typed stays. */
  moveTo(run: string, epoch: string): void {
    Object.assign(this.open.draft, { run, epoch });
    if (!this.isSending) this.open.attempt = null;
    if (this.inputs.epoch.value.trim() !== epoch) this.inputs.epoch.value = epoch;
    this.send({ type: "in_force", run, epoch });
    this.events.onMove();
  }

  focus(): void {
    this.inputs.learning_rate.focus();
    this.inputs.learning_rate.select();
  }

  receive(reply: InForce): void {
    const { draft } = this.open;
    if (reply.run !== draft.run || reply.epoch !== draft.epoch) return;
    for (const setting of SETTINGS) {
      const input = this.inputs[setting];
      this.inForce[setting] = reply[setting];
      input.classList.toggle("nbc-edited", draft[setting] !== "");
      if (draft[setting] || input.value === reply[setting]) continue;
      input.value = reply[setting];
      if (document.activeElement === input) input.select();
    }
  }

  update({ runs, attempt }: Family): void {
    const options = runs.filter(({ id, last_epoch }) => last_epoch || id === this.open.draft.run);
    const shown = Array.from(this.parent.options, (option) => option.value);
    if (String(shown) !== String(options.map(({ id }) => id))) {
      this.parent.replaceChildren(
        ...options.map(({ id, name }) => element("option", { value: id }, name)),
      );
    }
    if (this.parent.value !== this.open.draft.run) this.parent.value = this.open.draft.run;
    this.parent.disabled = options.length < 2;
    const own = attempt?.id === this.open.attempt ? attempt : null;
    this.showSending(this.open.attempt !== null && !own?.is_done, own?.error ?? "");
    if (own?.is_done && !own.error) this.events.onClose();
  }

  private submit(): void {
    if (this.isSending) return;
    this.open.attempt = Math.random().toString(36).slice(2);
    this.showSending(true, "");
    this.send({ type: "fork", id: this.open.attempt, ...this.open.draft });
  }

  private showSending(isSending: boolean, error: string): void {
    this.isSending = isSending;
    // Not `disabled`, which would drop the keyboard's focus.
    this.start.ariaDisabled = String(isSending);
    setText(this.start, isSending ? "Starting…" : "Start fork");
    setText(this.error, error);
    this.error.hidden = !error;
  }
}

function field(name: string, placeholder: string): HTMLInputElement {
  return element("input", { name, placeholder, inputmode: "decimal", autocomplete: "off" });
}
