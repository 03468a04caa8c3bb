import type { JupyterFrontEnd } from "@jupyterlab/application";
import { button, element, setText } from "../dom";
import { CLICK_WAITS } from "../panel/receipts";
import type { Link } from "./link";
import type { Links } from "./links";

/** The top of the sidebar: a form to connect, or the cluster with its links. */
export class Connection {
  readonly node: HTMLElement;
  private readonly form: HTMLFieldSetElement;
  private readonly fields = {
    target: element("input", {
      placeholder: "Empty for local workers",
      title: "A cluster file, a scheduler's address or file, or a variable with a Dask client",
      spellcheck: "false",
    }),
    workers: element("input", { placeholder: "Default", inputmode: "numeric" }),
  };
  private readonly submit = element("button", { type: "submit", class: "nbc-button" });
  private readonly connected: HTMLElement;
  private readonly address = element("span", { class: "nbc-name" });
  private readonly note = element("div", { class: "nbc-muted", role: "status" });
  private readonly error = element("div", { class: "nbc-note nbc-alert", role: "alert" });
  private readonly waiting = element("div", { class: "nbc-note", role: "status" });
  private readonly actions = new Map<string, HTMLButtonElement>();

  constructor(
    private readonly commands: JupyterFrontEnd["commands"],
    links: Links,
  ) {
    const { target, workers } = this.fields;
    this.form = element(
      "fieldset",
      { class: "nbc-controls nbc-connect" },
      element("label", {}, "Scheduler", target),
      element("label", {}, "Workers", workers),
      this.submit,
    );
    const form = element("form", {}, this.form);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      void links.current?.connect();
    });
    form.addEventListener("input", () => {
      Object.assign(links.current?.typed ?? {}, { target: target.value, workers: workers.value });
    });
    this.connected = element(
      "div",
      { class: "nbc-connected" },
      this.address,
      element(
        "div",
        { class: "nbc-actions" },
        this.action("nbcluster:open-dashboard", "Dashboard"),
        this.action("nbcluster:open-logs", "Log folder"),
        this.action("nbcluster:disconnect", "Disconnect"),
      ),
    );
    this.node = element(
      "div",
      { class: "nbc-connection" },
      this.note,
      this.connected,
      form,
      this.error,
      this.waiting,
    );
  }

  update(link: Link | null): void {
    const { cluster = null, activity = "", error = "" } = link?.state ?? {};
    for (const name of ["target", "workers"] as const) {
      const typed = link?.typed[name] ?? "";
      if (this.fields[name].value !== typed) this.fields[name].value = typed;
    }
    setText(this.waiting, link?.receipts.isOverdue ? CLICK_WAITS : "");
    this.waiting.hidden = !this.waiting.textContent;
    setText(this.note, noteFor(link));
    setText(this.address, (this.address.title = cluster?.address ?? ""));
    setText(this.submit, activity ? `${activity}…` : "Connect");
    setText(this.error, error);
    this.error.hidden = !error;
    this.connected.hidden = !cluster;
    this.form.hidden = Boolean(cluster) || !link?.hasKernel;
    this.form.disabled = Boolean(activity);
    for (const [command, node] of this.actions) node.disabled = !this.commands.isEnabled(command);
  }

  private action(command: string, label: string): HTMLElement {
    const node = button(() => void this.commands.execute(command), "nbc-link", label);
    this.actions.set(command, node);
    return node;
  }
}

function noteFor(link: Link | null): string {
  if (!link) return "Open a notebook to see its cluster.";
  const notebook = link.context.sessionContext.name;
  if (!link.hasKernel) return `${notebook} has no kernel.`;
  return `${notebook} is ${link.state.cluster ? "connected to" : "not connected."}`;
}
