// Which runs the Curves and Settings tabs compare, and the colour of each.

import { choose, chosenList } from "./address.js";
import { byId, make, quiet, setChildren, swatch } from "./dom.js";

const COLOURS = [
  "#2fb5b0", "#f5953a", "#a77bf3", "#f2607f", "#4c8dff", "#93b83a",
  "#e879d6", "#8c99b3", "#b9773f", "#2e9e5b", "#d9c02b", "#7fd6ff",
];
/** Hues that are this far apart never repeat. */
const GOLDEN_ANGLE = 137.508;

const colourOf = (slot) => COLOURS[slot] ?? `hsl(${((slot * GOLDEN_ANGLE) % 360).toFixed(1)} 60% 55%)`;
/** The label of each run, by its name. They are kept so that a checkbox keeps its focus. */
const labels = new Map();

/** A run's place in this list gives its colour. One that leaves is replaced by null, so no other colour shifts. */
function slots(run) {
  const listed = chosenList("with", (name) => name === null || typeof name === "string") ?? [];
  return withRun(listed, run);
}

function withRun(listed, name) {
  if (listed.includes(name)) return listed;
  return listed.includes(null) ? listed.with(listed.indexOf(null), name) : [...listed, name];
}

/** The list for the address once `name` is the main run. A lone run is replaced, and a comparison is joined. */
export function slotsFor(name, formerRun) {
  const listed = slots(formerRun);
  return listed.filter((one) => one !== null).length > 1 ? withRun(listed, name) : null;
}

/** Shows a checkbox for each of `runs`. Returns the name and the colour of each run that is compared. */
export function showCompared({ run, runs }) {
  const listed = slots(run);
  const gone = listed.filter((name) => name !== null && !runs.includes(name));
  const update = (name) => {
    if (!labels.has(name)) labels.set(name, make("label", {}, make("input", { type: "checkbox" }), swatch(), name, quiet()));
    const label = labels.get(name);
    const [box, colour, note] = label.children;
    box.checked = listed.includes(name);
    box.disabled = name === run;
    box.onchange = () => choose({ with: box.checked ? withRun(slots(run), name) : slots(run).map((one) => (one === name ? null : one)) });
    colour.style.background = box.checked ? colourOf(listed.indexOf(name)) : "transparent";
    note.textContent = gone.includes(name) ? " (gone)" : "";
    return label;
  };
  setChildren(byId("compared-runs"), [...new Set([...runs, ...gone])].map(update));
  const present = listed.map((name, slot) => ({ name, colour: colourOf(slot) }));
  return present.filter(({ name }) => runs.includes(name));
}
