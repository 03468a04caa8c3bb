/** All that each panel's widget carries. It takes the panel's code from the kernel's carrier. */
import type { AnyModel } from "@anywidget/types";
import { element } from "../dom";
import type { Carrier, connect } from "./index";
import { EXTENSION_MARK, PROTOCOL } from "./protocol";

type Model = AnyModel<{ carrier: string; panel_id: string; fallback: string }>;
type Follow = ReturnType<typeof connect>;

async function load(carrier: Carrier): Promise<Follow> {
  const url = URL.createObjectURL(new Blob([carrier.get("code")], { type: "text/javascript" }));
  try {
    return ((await import(url)) as { connect: typeof connect }).connect(carrier);
  } finally {
    URL.revokeObjectURL(url);
  }
}

export default function widget() {
  const life = new AbortController();
  let following: Promise<ReturnType<Follow>> | undefined;

  async function follow(model: Model) {
    const found: unknown = await model.widget_manager.get_model(model.get("carrier"));
    // Each widget has its own copy of this module, so what they share is kept on the carrier.
    const carrier = found as Carrier & { nbcluster?: Promise<Follow> };
    return (await (carrier.nbcluster ??= load(carrier)))(model.get("panel_id"), life.signal);
  }

  return {
    // It does not wait: anywidget allows 2 s.
    initialize({ model }: { model: Model }) {
      if (document.body.dataset[EXTENSION_MARK] !== String(PROTOCOL)) following = follow(model);
      return () => life.abort();
    },
    render({ model, el }: { model: Model; el: HTMLElement }) {
      const view = new AbortController();
      const host = el.appendChild(document.createElement("nbcluster-panel"));
      host.append(element("div", { style: "white-space: pre-wrap" }, model.get("fallback")));
      // It may be in a shadow root, where a search of the page would not find it.
      void (following ??= follow(model)).then((mount) => {
        if (!view.signal.aborted) mount(host, view.signal);
      });
      return () => view.abort();
    },
  };
}
