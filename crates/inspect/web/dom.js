// Builds and updates elements. Text reaches the page only as text nodes, so it is never taken for markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  Object.assign(element.style, style);
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

export const quiet = (...children) => make("span", { className: "quiet" }, ...children);
export const swatch = (background) => make("span", { className: "swatch", style: { background } });
export const row = (...cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, cell)));
export const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

/** Replacing equal text would drop the user's selection of it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Makes `elements` the children of `parent`. Those that are there already stay put, and so keep their focus. */
export function setChildren(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  elements.forEach((element, index) => {
    if (parent.children[index] !== element) parent.insertBefore(element, parent.children[index] ?? null);
  });
}

const builtFrom = new WeakMap();

/** Gives `parent` a child for each of `items`. Only an item that has changed is built again. */
export function showEach(parent, items, build) {
  const existing = Map.groupBy(parent.children, (child) => builtFrom.get(child));
  const elements = items.map((item) => {
    const source = JSON.stringify(item);
    const element = existing.get(source)?.shift() ?? build(item);
    builtFrom.set(element, source);
    return element;
  });
  setChildren(parent, elements);
}

/** `options` are pairs of a value and a label. */
export function fillSelect(select, options, value) {
  showEach(select, options, ([key, label]) => make("option", { value: key }, label));
  // Setting even an equal value would disturb a menu that is open.
  if (select.value !== String(value)) select.value = value;
}

/** The field with an edit that the user has not yet confirmed. */
let editedField = null;
addEventListener("input", ({ target }) => (editedField = target));
for (const event of ["change", "focusout"]) addEventListener(event, () => (editedField = null));

export function setUnlessTyping(input, value) {
  if (input !== editedField && input.value !== String(value)) input.value = value;
}
