/** The module that anywidget loads, once for each run, sweep or comparison. */
import { createComparison } from "./comparison";
import { Preferences } from "./preferences";
import type { Model } from "./protocol";
import { revive } from "./revive";
import { createSweep } from "./sweep";
import { createPanel } from "./view";

interface Context {
  model: Model;
  signal: AbortSignal;
}

export default function widget() {
  const preferences = new Preferences();
  const create = (model: Model, signal: AbortSignal) => {
    if (model.get("sweep")) return createSweep(model, preferences, signal);
    return (model.get("runs") ? createComparison : createPanel)(model, preferences, signal);
  };
  return {
    initialize({ model, signal }: Context): void {
      revive(model.get("panel_id"), (view) => create(model, view), signal);
    },
    render({ model, signal, el }: Context & { el: HTMLElement }): void {
      el.append(create(model, signal));
    },
  };
}
