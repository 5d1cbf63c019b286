// The Memory tab: the latest figures, memory over some steps, and what each device holds now.

import { choose, chosen, chosenNumber, chosenRange } from "./address.js";
import { byId, fillSelect, make, quiet, row, setText, setUnlessTyping, showEach, swatch } from "./dom.js";
import { figure, size, stepRange } from "./format.js";
import { inOrder, kindColour, kindName } from "./kinds.js";
import { ask, route } from "./server.js";
import { showTimeline } from "./timeline.js";

const SPANS = [1, 3, 10, 50];
const USUAL_SPAN = 3;
const MOST_ROWS = 8;
const FIGURES = [
  ["Reward", "train/reward", figure],
  ["Held-out reward", "eval/reward", figure],
  ["Tokens per second", "timing/tokens_per_s", figure],
  ["Step time", "timing/step_s", (seconds) => `${figure(seconds)} s`],
  ["Peak memory", "memory/peak_bytes", size],
  ["Peak reserved", "memory/peak_reserved_bytes", size],
  ["Moved in a step", "memory/moved_bytes", size],
];

export async function showMemory(state) {
  const { run, snapshot, deviceNames } = state;
  const span = SPANS.find((steps) => String(steps) === chosen("span")) ?? USUAL_SPAN;
  const last = Math.min(chosenNumber("last", "A step") ?? Infinity, snapshot.step);
  const first = Math.max(0, last - span + 1);
  // A link may name a device that this run lacks.
  const device = Math.max(0, deviceNames.findIndex((_, index) => String(index) === chosen("device")));
  const [events, metrics] = await Promise.all([ask("timeline", { run, first, last }), ask("figures", { run })]);
  return () => {
    const range = chosenRange("seconds");
    fillSelect(byId("device"), deviceNames.map((name, index) => [index, name]), device);
    byId("device").hidden = deviceNames.length < 2;
    byId("trace").href = route("trace", { run, first, last });
    showSteps({ first, last, span, isZoomed: range !== null });
    showFigures(snapshot, metrics);
    showNow(state);
    // A zoom fixes the steps too. Otherwise a live run would move on from under it.
    const zoomTo = (seconds) => choose(seconds ? { seconds: seconds.map(roundedTime), last } : { seconds: null });
    const ownEvents = events.filter((event) => (event.device ?? device) === device);
    showTimeline(ownEvents, { capacity: snapshot.devices[device]?.capacity_bytes, range, zoomTo });
  };
}

const roundedTime = (seconds) => Math.max(0, Number(seconds.toFixed(6)));
const goToStep = (last) => choose({ last, seconds: null });

function showSteps({ first, last, span, isZoomed }) {
  setUnlessTyping(byId("last"), last);
  fillSelect(byId("span"), SPANS.map((steps) => [steps, steps === 1 ? "1 step" : `${steps} steps`]), span);
  byId("earlier").onclick = () => goToStep(Math.max(0, last - span));
  byId("later").onclick = () => goToStep(last + span);
  setText(byId("timeline-note"), isZoomed ? `Zoomed within ${stepRange(first, last)}.` : "Drag over a chart to zoom.");
  byId("timeline-unzoom").hidden = !isZoomed;
}

function showFigures(snapshot, metrics) {
  const figures = FIGURES.filter(([, key]) => metrics[key] != null).map(([label, key, format]) => [label, format(metrics[key])]);
  const policy = snapshot.models.find(({ name }) => name === "policy");
  byId("figures").hidden = figures.length === 0;
  if (policy) figures.push(["Weight version", String(policy.weight_version)]);
  showEach(byId("figures"), figures, ([label, value]) => make("section", {}, quiet(label), make("b", {}, value)));
}

function showNow({ snapshot, deviceNames, jobStates, moveTexts }) {
  const isLive = snapshot.status === "running";
  setText(byId("now-title"), isLive ? "Now" : "When it was last seen");
  showEach(byId("places"), barsOf(snapshot, deviceNames), makeBar);

  const jobs = snapshot.jobs.map((job, index) => ({ ...job, state: jobStates[index], isRunning: isLive && !job.waiting_for }));
  showEach(byId("jobs"), jobs.slice(0, MOST_ROWS), ({ phase, finished_stages: finished, stages, state, isRunning }) =>
    row(phase, `${finished}/${stages}`, make("span", { className: isRunning ? "good" : "quiet" }, state)),
  );
  const moves = snapshot.moves.map((move, index) => ({ ...move, text: moveTexts[index] }));
  byId("no-moves").hidden = moves.length > 0;
  showEach(byId("moves"), moves.slice(-MOST_ROWS).reverse(), ({ in_step: step, bytes, kind, text }) =>
    row(`step ${step}`, size(bytes), make("span", {}, swatch(kindColour(kind)), text)),
  );
}

/** A bar for each device, for what a GPU's allocator has reserved, and for host memory and the disk. */
function barsOf({ devices, tiers }, deviceNames) {
  const places = [...devices, ...tiers.filter((tier) => tier.capacity_bytes !== 0)];
  const largest = Math.max(1, ...places.map((place) => place.capacity_bytes ?? place.used_bytes));
  return places.flatMap((place, index) => {
    const { capacity_bytes: capacity, bytes_by_kind: byKind, scratch_bytes: scratch } = place;
    const parts = inOrder(Object.keys(byKind)).map((kind) => ({ name: kindName(kind), bytes: byKind[kind], colour: kindColour(kind) }));
    if (scratch) parts.push({ name: "scratch", bytes: scratch });
    const held = { label: deviceNames[index] ?? place.location, used: place.used_bytes, capacity, scale: capacity ?? largest, parts };

    const { reserved_bytes: reserved, reserved_limit_bytes: limit } = place;
    if (reserved == null) return [held];
    const taken = [{ name: "tensors, gaps and cache", bytes: reserved, colour: "#5b6b8c" }];
    return [held, { label: "reserved", used: reserved, capacity: limit, scale: limit ?? reserved, parts: taken }];
  });
}

function makeBar({ label, used, capacity, scale, parts }) {
  const makePart = ({ name, bytes, colour }) => {
    const style = { width: `${(100 * bytes) / scale}%`, background: colour ?? "" };
    return make("span", { className: colour ? "" : "scratch", title: `${name}: ${size(bytes)}`, style });
  };
  const total = quiet(capacity ? `${size(used)} of ${size(capacity)}` : size(used));
  return make("div", { className: "place" }, make("span", {}, label), make("div", { className: "bar" }, ...parts.map(makePart)), total);
}

byId("last").onchange = ({ target }) => goToStep(target.value);
byId("latest").onclick = () => goToStep(null);
byId("span").onchange = ({ target }) => choose({ span: target.value, seconds: null });
byId("device").onchange = ({ target }) => choose({ device: target.value });
byId("timeline-unzoom").onclick = () => choose({ seconds: null });
