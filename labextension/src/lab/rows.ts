import { element } from "../dom";

export interface Row<Item> {
  readonly node: HTMLElement;
  update(item: Item): void;
}

/** A titled list whose rows last as long as their items, so clicks and focus survive updates. */
export class Section<Item> {
  readonly node: HTMLElement;
  private readonly list = element("ul");
  private rows = new Map<string, Row<Item>>();

  constructor(
    title: string,
    private readonly keyOf: (item: Item) => string,
    private readonly createRow: (key: string) => Row<Item>,
  ) {
    this.node = element("section", { "aria-label": title }, element("h3", {}, title), this.list);
  }

  update(items: Item[]): void {
    const old = this.rows;
    this.rows = new Map();
    for (const item of items) {
      const key = this.keyOf(item);
      const row = old.get(key) ?? this.createRow(key);
      row.update(item);
      this.rows.set(key, row);
    }
    for (const [key, row] of old) if (!this.rows.has(key)) row.node.remove();
    [...this.rows.values()].forEach(({ node }, index) => {
      const present = this.list.children.item(index);
      if (present !== node) this.list.insertBefore(node, present);
    });
    this.node.hidden = items.length === 0;
  }
}
