/** The module that anywidget loads, once for each run. */
import { Preferences } from "./preferences";
import type { Model } from "./protocol";
import { revive } from "./revive";
import { createPanel } from "./view";

interface Context {
  model: Model;
  signal: AbortSignal;
}

export default function widget() {
  const preferences = new Preferences();
  return {
    initialize({ model, signal }: Context): void {
      revive(model.get("panel_id"), (view) => createPanel(model, preferences, view), signal);
    },
    render({ model, signal, el }: Context & { el: HTMLElement }): void {
      el.append(createPanel(model, preferences, signal));
    },
  };
}
