// The kinds of resource: their names, colours and order.

const COLOURS = new Map([
  ["weights", "#4c8dff"],
  ["adapters", "#7fd6ff"],
  ["master_weights", "#2fb8c9"],
  ["optimizer_state", "#a77bf3"],
  ["gradients", "#f2708f"],
  ["activations", "#f5b544"],
  ["kv_cache", "#3ecf8e"],
  ["experience", "#9aa7bf"],
]);
/** For the kinds that plugins add. */
const OTHER_COLOURS = ["#ff8f4d", "#c8d64b", "#e879d6", "#5eead4"];

export const kindName = (kind) => kind.replaceAll("_", " ");

export function kindColour(kind) {
  const hash = [...kind].reduce((sum, letter) => sum + letter.codePointAt(0), 0);
  return COLOURS.get(kind) ?? OTHER_COLOURS[hash % OTHER_COLOURS.length];
}

/** Long-lived kinds first, so that they are at the bottom of a stack. */
export function inOrder(kinds) {
  const usual = [...COLOURS.keys()];
  const rank = (kind) => (COLOURS.has(kind) ? usual.indexOf(kind) : usual.indexOf("optimizer_state") + 0.5);
  return [...new Set(kinds)].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
}
