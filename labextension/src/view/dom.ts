/** Builds elements. Strings become text nodes, never markup. */

export type Child = Node | string | false | null | undefined;

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  classes = "",
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const made = document.createElement(tag);
  made.classList.add(...classes.split(" ").flatMap((name) => (name ? [`ite-${name}`] : [])));
  made.append(...present(children));
  return made;
}

export function present(children: Child[]): (Node | string)[] {
  return children.filter((child): child is Node | string => Boolean(child));
}

export function withAttributes<Made extends Element>(made: Made, attributes: Record<string, string>): Made {
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  return made;
}

/** `key` lets the focus find the button again after a redraw. */
export function button(classes: string, key: string, onClick: () => void, ...children: Child[]): HTMLButtonElement {
  const made = withAttributes(element("button", classes, ...children), { type: "button", "data-key": key });
  made.addEventListener("click", onClick);
  return made;
}

export function decoration(classes: string, text = ""): HTMLElement {
  return withAttributes(element("span", classes, text), { "aria-hidden": "true" });
}

/** A sentence, with its `quoted` parts as code. */
export function prose(text: string): Child[] {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", "", part) : part));
}

export function size(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${bytes} B`;
}

/** A part of the view that is redrawn only when its data changes, and keeps the keyboard focus when it is. */
export class Region {
  private _drawn = "";

  constructor(readonly node: HTMLElement) {}

  update(data: unknown, draw: () => Child[]): void {
    const current = JSON.stringify(data ?? null);
    if (current === this._drawn) {
      return;
    }
    this._drawn = current;
    const controls = () => [...this.node.querySelectorAll<HTMLElement>("[data-key]")];
    const position = controls().findIndex((control) => control.matches(":focus"));
    const key = controls()[position]?.dataset.key;
    this.node.replaceChildren(...present(draw()));
    if (key) {
      // If the control is gone, as the last "Show more" is, the focus goes to what took its place.
      const now = controls();
      (now.find((control) => control.dataset.key === key) ?? now[position] ?? now.at(-1))?.focus({
        preventScroll: true,
      });
    }
  }
}
