import { expect, test } from "vitest";
import { element } from "../../src/dom";
import { forEachHost } from "../../src/panel/hosts";
import { texts, useFreshPage } from "../support";

useFreshPage();

async function addPicture(id: string): Promise<HTMLElement> {
  const picture = document.createElement("nbcluster-panel");
  picture.dataset.panel = id;
  document.body.append(picture);
  await Promise.resolve();
  return picture;
}

test("a panel covers each of its own pictures once, for as long as its feed lives", async () => {
  const widget = new AbortController();
  const views: AbortSignal[] = [];
  const first = await addPicture("mine");
  const mount = (host: Element, signal: AbortSignal) => {
    const view = host.appendChild(element("p", {}, `view ${views.push(signal)}`));
    signal.addEventListener("abort", () => view.remove());
  };
  forEachHost("mine", mount, widget.signal);
  await addPicture("other");
  await addPicture("mine");
  expect(texts(document.body, "nbcluster-panel")).toEqual(["view 1", "", "view 2"]);

  first.remove();
  await Promise.resolve();
  expect(views.map((view) => view.aborted)).toEqual([true, false]);

  widget.abort();
  await addPicture("mine");
  expect(texts(document.body, "nbcluster-panel")).toEqual(["", "", ""]);
});
