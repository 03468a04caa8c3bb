type Child = Node | string;

/** Builds an element. A string child becomes a text node, so it is never read as HTML. */
export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Record<string, string> = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function button(onClick: () => void, className: string, ...children: Child[]) {
  const node = element("button", { type: "button", class: className }, ...children);
  node.addEventListener("click", onClick);
  return node;
}

export function svg(tag: string, attributes: Record<string, string>, ...children: Node[]) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** A filled 16 by 16 icon, beside text that says the same. */
export function icon(path: string): SVGElement {
  return svg("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: path }));
}

/** Leaves equal text alone, which keeps a selection and spares screen readers a repeat. */
export function setText(node: Node, text: string): void {
  if (node.textContent !== text) node.textContent = text;
}
