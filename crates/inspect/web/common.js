// What the tabs share. Text reaches the page only through `make`, as text nodes.

const KIND_COLOURS = {
  weights: "#4c8dff", adapters: "#7fd6ff", master_weights: "#2fb8c9", optimizer_state: "#a77bf3",
  gradients: "#f2708f", activations: "#f5b544", kv_cache: "#3ecf8e", experience: "#9aa7bf",
};
const OTHER_COLOURS = ["#ff8f4d", "#c8d64b", "#e879d6", "#5eead4"];

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  Object.assign(element.style, style);
  element.append(...children.filter((child) => child != null));
  return element;
}

export const swatch = (background) => make("span", { className: "swatch", style: { background } });
export const row = (...cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, cell)));
export const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
export const words = (kind) => kind.replaceAll("_", " ");

export function kindColour(kind) {
  const hash = [...kind].reduce((sum, letter) => sum + letter.codePointAt(0), 0);
  return Object.hasOwn(KIND_COLOURS, kind) ? KIND_COLOURS[kind] : OTHER_COLOURS[hash % OTHER_COLOURS.length];
}

/** Long-lived kinds first, so that they are at the bottom of a stack. */
export function inOrder(kinds) {
  const usual = Object.keys(KIND_COLOURS);
  const rank = (kind) => (usual.includes(kind) ? usual.indexOf(kind) : usual.indexOf("optimizer_state") + 0.5);
  return [...new Set(kinds)].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
}

export const figure = (value) => (value == null ? "–" : `${Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 5))}`);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${figure(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const address = (topic, question) => `api/${topic}?${new URLSearchParams(question)}`;

export async function ask(topic, question = {}) {
  const response = await fetch(address(topic, question));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// What is shown is in the address, so that a view can be bookmarked.
const choices = () => new URLSearchParams(location.hash.slice(1));
export const chosen = (name) => choices().get(name);

export function choose(changes) {
  const all = choices();
  for (const [name, value] of Object.entries(changes)) {
    if (value == null || value === "") all.delete(name);
    else all.set(name, value);
  }
  location.hash = all;
}

const shown = new Map();

/** Whether `value` differs from what `name` last showed. Redrawing would lose a zoom or a selection. */
export function hasChanged(name, value) {
  const text = JSON.stringify([value, innerWidth, theme("page")]);
  return shown.get(name) !== text && shown.set(name, text);
}

export function fillSelect(select, options, value) {
  if (hasChanged(select.id, options)) select.replaceChildren(...options.map(([key, label]) => make("option", { value: key }, label)));
  select.value = value;
}

export function setUnlessTyping(input, value) {
  if (document.activeElement !== input) input.value = value;
}

export function axis(options) {
  return { stroke: theme("quiet"), font: "11px system-ui", grid: { stroke: theme("line"), width: 1 }, ticks: { show: false }, ...options };
}

/** A chart plugin that shows, beside the pointer, the lines that `describe` gives. */
export function tooltip(describe) {
  const box = byId("tooltip");
  const show = (chart, event) => {
    const lines = describe(chart);
    box.replaceChildren(...lines.map((line) => make("div", {}, ...line)));
    box.hidden = lines.length === 0;
    box.style.left = `${Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 8)}px`;
    box.style.top = `${event.clientY + 14}px`;
  };
  const init = (chart) => {
    chart.over.addEventListener("mouseleave", () => (box.hidden = true));
    chart.root.addEventListener("mousemove", (event) => event.target === chart.over && show(chart, event));
  };
  return { hooks: { init, destroy: () => (box.hidden = true) } };
}
