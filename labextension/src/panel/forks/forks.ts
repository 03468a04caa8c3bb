import { button, element } from "../../dom";
import type { Board } from "../board";
import type { Preferences } from "../preferences";
import type { Send } from "../protocol";
import { ForkForm } from "./form";
import { MemberTable } from "./members";
import type { Family, InForce } from "./protocol";

/** All that a run's panel has for forks: the link and the clicks, the form, and the rows. */
export class Forks {
  readonly link = button(() => this.open(), "nbc-link", "Fork");
  readonly node: HTMLElement;
  private readonly members: MemberTable;
  private family: Family | null = null;
  private form: ForkForm | null = null;
  private opener: Element | null = null;

  constructor(
    private readonly send: Send,
    private readonly preferences: Preferences,
    private readonly board: Board,
  ) {
    this.link.title = "Go back to an epoch, and train on from there with other settings";
    this.members = new MemberTable(send, preferences, () => board.draw());
    this.node = element("div", { class: "nbc-forks" }, this.members.node);
  }

  update(family: Family | null, isKnown: boolean): void {
    this.family = family;
    const canFork = isKnown && !!family?.runs.some(({ last_epoch }) => last_epoch > 0);
    this.link.hidden = !canFork;
    this.board.onEpoch = canFork ? (epoch, run) => this.open(epoch, run) : null;
    if (family) this.members.update(family, isKnown);
    const { fork } = this.preferences;
    if (fork && canFork && !this.form) this.show().moveTo(fork.draft.run, fork.draft.epoch);
    if (family) this.form?.update(family);
    this.node.hidden = !family || (!this.form && this.members.node.hidden);
  }

  receive(reply: InForce): void {
    this.form?.receive(reply);
  }

  /** With no epoch, at the run's latest. */
  private open(epoch?: number, run = this.family?.own): void {
    const member = this.family?.runs.find(({ id }) => id === run);
    if (!member) return;
    this.opener = document.activeElement;
    const form = this.form ?? this.show();
    this.node.hidden = false;
    form.moveTo(member.id, String(epoch ?? member.last_epoch));
    form.focus();
  }

  private show(): ForkForm {
    const draft = { run: "", epoch: "", epochs: "", learning_rate: "", name: "" };
    const open = (this.preferences.fork ??= { draft, attempt: null });
    const onMove = () => {
      this.board.setForkEpoch(/^\d+$/.test(open.draft.epoch) ? Number(open.draft.epoch) : null);
      if (this.family) this.form?.update(this.family);
    };
    this.form = new ForkForm(open, this.send, { onMove, onClose: () => this.close() });
    this.node.prepend(this.form.node);
    return this.form;
  }

  private close(): void {
    const hadFocus = this.form?.node.contains(document.activeElement);
    this.form?.node.remove();
    this.form = this.preferences.fork = null;
    this.board.setForkEpoch(null);
    this.node.hidden = this.members.node.hidden;
    if (hadFocus) (this.opener instanceof HTMLElement ? this.opener : this.link).focus();
  }
}
