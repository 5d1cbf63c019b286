// Memory over time, above the jobs and transfers that explain it. The three charts share one range of time.

import { LiveChart, axis, tooltip, zoom } from "./charts.js";
import { byId, make, showEach, swatch, theme } from "./dom.js";
import { figure, size } from "./format.js";
import { inOrder, kindColour, kindName } from "./kinds.js";

const AXIS_WIDTH = 84;
const LABEL_WIDTH = 18;
const LANES = ["jobs", "to device", "from device", "host"];
const LANE_HEIGHT = 22;
const PHASE_COLOURS = new Map([
  ["generate", "#2a9d6c"],
  ["train", "#d1557a"],
  ["update", "#8a5fd6"],
  ["eval", "#2b93a8"],
  ["critic_train", "#c9772e"],
  ["critic_update", "#6d5bd0"],
]);
const OTHER_PHASE_COLOUR = "#5b6b8c";
const BYTE_TICKS = Array.from({ length: 42 }, (_, power) => 2 ** power);
const PLACES = {
  resident: { label: "on device", height: 280 },
  offloaded: { label: "offloaded", height: 110 },
};

const charts = Object.fromEntries(["resident", "lanes", "offloaded"].map((id) => [id, new LiveChart(byId(id))]));
/** What the charts draw now. Their hooks read it, so that new events need no new charts. */
let shown = null;

/** Draws one device's `events`. `range` is the seconds that are zoomed to, or null, and `zoomTo` changes it. */
export function showTimeline(events, { capacity, range, zoomTo }) {
  const samples = events.filter(({ type }) => type === "memory");
  const kinds = inOrder(samples.flatMap(({ resident, offloaded }) => Object.keys({ ...resident, ...offloaded })));
  byId("no-events").hidden = samples.length > 0;
  showEach(byId("legend"), kinds, (kind) => make("span", {}, swatch(kindColour(kind)), kindName(kind)));
  if (samples.length === 0) {
    Object.values(charts).forEach((chart) => chart.remove());
    return;
  }
  const start = events.reduce((least, event) => Math.min(least, event.start), Infinity);
  const end = events.reduce((most, event) => Math.max(most, event.end), 0);
  shown = {
    kinds,
    capacity,
    zoomTo,
    range: range ?? [start, end],
    // The first and the last sample are stretched to the edges.
    samples: [{ ...samples[0], start }, ...samples, { ...samples.at(-1), start: end }],
    slices: events.filter(({ type }) => type !== "memory").map((event) => ({ ...event, lane: LANES.indexOf(laneOf(event)) })),
    hasOffloaded: samples.some(({ offloaded }) => Object.keys(offloaded).length > 0),
  };
  showStack("resident");
  charts.lanes.show({ layout: null, options: laneOptions, content: shown, data: [shown.range, [0, 0]] });
  if (shown.hasOffloaded) showStack("offloaded");
  else charts.offloaded.remove();
}

function laneOf({ type, device, to }) {
  if (type === "job") return device == null ? "host" : "jobs";
  return to === "device" ? "to device" : "from device";
}

/** The options under which the charts line up. */
function aligned({ yScale, describe, ...options }) {
  return {
    padding: [10, 8, 7, 0],
    cursor: { sync: { key: "timeline" }, points: { show: false }, y: false },
    scales: { x: { time: false, range: () => shown.range }, y: yScale },
    plugins: [tooltip(describe), zoom((range) => shown.zoomTo(range))],
    ...options,
  };
}

function showStack(place) {
  const { samples, kinds } = shown;
  let below = samples.map(() => 0);
  const tops = kinds.map((kind) => (below = below.map((bytes, index) => bytes + (samples[index][place][kind] ?? 0))));
  // The tallest is drawn first, and each of the others over it.
  const data = [samples.map(({ start }) => start), ...tops.reverse()];
  charts[place].show({ layout: kinds, options: () => stackOptions(place), content: shown, data });
}

function stackOptions(place) {
  const { label, height } = PLACES[place];
  const hasBudget = place === "resident";
  const top = (peak) => {
    // A budget that is far above the peak would flatten the chart.
    const showsBudget = hasBudget && shown.capacity && (shown.hasOffloaded || shown.capacity < 2 * peak);
    return 1.06 * Math.max(peak, showsBudget ? shown.capacity : 1);
  };
  const describe = (chart, x) => {
    const sample = shown.samples.findLast(({ start }) => start <= chart.posToVal(x, "x")) ?? shown.samples[0];
    const present = shown.kinds.filter((kind) => sample[place][kind]).reverse();
    const lineOf = (kind) => [swatch(kindColour(kind)), `${kindName(kind)}: ${size(sample[place][kind])}`];
    return [[`step ${sample.step}, ${label}`], ...present.map(lineOf)];
  };
  const seriesOf = (kind) => ({ fill: kindColour(kind), width: 0, points: { show: false }, paths: uPlot.paths.stepped({ align: 1 }) });
  const byteAxis = axis({
    size: AXIS_WIDTH - LABEL_WIDTH,
    label,
    labelSize: LABEL_WIDTH,
    labelFont: "11px system-ui",
    incrs: BYTE_TICKS,
    values: (_, ticks) => ticks.map(size),
  });
  return aligned({
    height,
    describe,
    yScale: { range: (_chart, _least, peak) => [0, top(peak ?? 0)] },
    axes: [{ show: false }, byteAxis],
    series: [{}, ...shown.kinds.toReversed().map(seriesOf)],
    hooks: { draw: hasBudget ? [drawBudget] : [] },
  });
}

const canvasFont = () => `${11 * devicePixelRatio}px system-ui`;

function drawBudget(chart) {
  if (!(shown.capacity <= chart.scales.y.max)) return;
  const { ctx, bbox } = chart;
  const y = chart.valToPos(shown.capacity, "y", true);
  ctx.save();
  ctx.strokeStyle = theme("text");
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([5, 5]);
  ctx.stroke(new Path2D(`M${bbox.left} ${y}h${bbox.width}`));
  Object.assign(ctx, { fillStyle: theme("text"), textAlign: "right", textBaseline: "bottom", font: canvasFont() });
  ctx.fillText(`budget ${size(shown.capacity)}`, bbox.left + bbox.width, y - 3);
  ctx.restore();
}

function laneOptions() {
  const timeAxis = axis({ size: 28, space: 80, values: (_, ticks) => ticks.map((time) => `${Number(time.toFixed(3))} s`) });
  const laneAxis = axis({ size: AXIS_WIDTH, grid: { show: false }, splits: () => LANES.map((_, lane) => lane + 0.5), values: () => LANES });
  return aligned({
    height: LANES.length * LANE_HEIGHT + 45,
    describe: describeSlices,
    yScale: { dir: -1, range: [0, LANES.length] },
    axes: [timeAxis, laneAxis],
    series: [{}, { paths: () => null, points: { show: false } }],
    hooks: { draw: [drawSlices] },
  });
}

function drawSlices(chart) {
  const { ctx, bbox } = chart;
  const height = bbox.height / LANES.length;
  ctx.save();
  ctx.clip(new Path2D(`M${bbox.left} ${bbox.top}h${bbox.width}v${bbox.height}h${-bbox.width}z`));
  Object.assign(ctx, { textAlign: "left", textBaseline: "middle", font: canvasFont() });
  for (const { start, end, lane, kind, phase, step } of shown.slices) {
    const left = Math.max(chart.valToPos(start, "x", true), bbox.left - 1);
    const right = chart.valToPos(end, "x", true);
    const y = bbox.top + lane * height;
    // A gap of one pixel sets neighbouring jobs apart.
    const width = Math.max(1, right - left - (phase ? 1 : 0));
    ctx.fillStyle = kind ? kindColour(kind) : (PHASE_COLOURS.get(phase) ?? OTHER_PHASE_COLOUR);
    ctx.fillRect(left, y + 2, width, height - 4);
    const label = phase && [`${phase} ${step}`, phase].find((text) => ctx.measureText(text).width + 8 < width);
    ctx.fillStyle = "#fff";
    if (label) ctx.fillText(label, left + 4, y + height / 2);
  }
  ctx.restore();
}

function describeSlices(chart, x, y) {
  const lane = Math.floor(chart.posToVal(y, "y"));
  const isUnder = (slice) => slice.lane === lane && chart.valToPos(slice.start, "x") - 2 <= x && x <= chart.valToPos(slice.end, "x") + 2;
  const lineOf = ({ text, phase, step, bytes, start, end }) => {
    const cost = [bytes && size(bytes), `${figure(end - start)} s`].filter(Boolean).join(", ");
    return [`${text ?? `${phase}, step ${step}`} (${cost})`];
  };
  return shown.slices.filter(isUnder).slice(0, 5).map(lineOf);
}
