// The Curves tab: a chart for each metric, for one run or several.

import { choose, chosenList, chosenNumber, chosenRange } from "./address.js";
import { showCompared } from "./compared.js";
import { CurveChart } from "./curve.js";
import { byId, fillSelect, make, setChildren, setText, showEach } from "./dom.js";
import { count, formatOf, stepRange } from "./format.js";
import { ask } from "./server.js";

const USUAL_KEYS = [
  "train/reward",
  "eval/reward",
  "eval/loss",
  "train/zero_variance_fraction",
  "train/truncated_fraction",
  "train/mean_gen_tokens_per_sample",
  "train/entropy",
  "train/kl",
  "train/grad_norm",
  "train/loss",
  "critic/explained_var",
  "timing/tokens_per_s",
  "memory/peak_bytes",
];
const AVERAGES = [[1, "Each step"], ...[5, 20, 100].map((steps) => [steps, `Mean of ${steps} steps`])];

/** The section and the chart of each metric that is shown. */
const cards = new Map();
let shownRuns = [];

const chosenKeys = () => [...new Set(chosenList("keys", (key) => typeof key === "string") ?? USUAL_KEYS)];

export async function showCurves(state) {
  const compared = showCompared(state);
  const steps = chosenRange("steps")?.map(Math.round);
  const average = chosenNumber("average", "The number of steps in a mean") ?? 1;
  const runs = compared.map(({ name }) => name);
  const answer = await ask("curves", { runs, keys: chosenKeys(), first: steps?.[0], last: steps?.[1], average });
  return () => {
    shownRuns = runs;
    showEach(byId("metric-names"), answer.keys, (value) => make("option", { value }));
    fillSelect(byId("average"), AVERAGES, average);
    showZoom(steps, answer.width);
    showCharts(answer, compared);
  };
}

function showZoom(steps, bucketWidth) {
  const thinning = bucketWidth > 1 ? ` A point is the mean of ${count(bucketWidth)} steps, and the band is their range.` : "";
  setText(byId("curves-note"), `${steps ? `Zoomed to ${stepRange(...steps)}.` : "Drag over a chart to zoom."}${thinning}`);
  byId("curves-unzoom").hidden = !steps;
}

function showCharts({ buckets, charts }, compared) {
  for (const [key, { chart }] of cards) {
    if (charts.some((one) => one.key === key)) continue;
    chart.remove();
    cards.delete(key);
  }
  for (const { key } of charts) {
    if (!cards.has(key)) cards.set(key, makeCard(key));
  }
  // A chart needs its width, so all the sections are placed before any is drawn.
  setChildren(byId("charts"), charts.map(({ key }) => cards.get(key).section));
  byId("no-curves").hidden = charts.length > 0;
  for (const { key, lines } of charts) {
    cards.get(key).chart.show(buckets, lines.map((line, index) => ({ ...line, ...compared[index] })));
  }
}

function makeCard(key) {
  const onclick = () => choose({ keys: chosenKeys().filter((other) => other !== key) });
  const remove = make("button", { className: "bare controls", ariaLabel: `Remove ${key}`, onclick }, "×");
  const area = make("div");
  const section = make("section", { ariaLabel: key }, make("div", { className: "title" }, make("h2", {}, key), remove), area);
  return { section, chart: new CurveChart(area, formatOf(key), zoomTo) };
}

function zoomTo(range) {
  choose({ steps: range && [Math.max(0, Math.floor(range[0])), Math.ceil(range[1])] });
}

async function addMetric(event) {
  event.preventDefault();
  const field = byId("metric");
  const key = field.value.trim();
  // The list may lack a metric that few steps have, so the logs decide.
  const { charts } = await ask("curves", { runs: shownRuns, keys: [key] }).catch(() => ({ charts: [] }));
  if (charts.length === 0) {
    field.setCustomValidity("These runs have not logged such a metric.");
    field.reportValidity();
    return;
  }
  field.value = "";
  choose({ keys: [key, ...chosenKeys().filter((other) => other !== key)] });
}

byId("add-metric").onsubmit = addMetric;
byId("metric").oninput = ({ target }) => target.setCustomValidity("");
byId("average").onchange = ({ target }) => choose({ average: target.value });
byId("curves-unzoom").onclick = () => zoomTo(null);
