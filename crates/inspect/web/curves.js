// Training curves, for one run or several.

import { ask, axis, byId, choose, chosen, figure, fillSelect, hasChanged, make, size, swatch, tooltip } from "./common.js";

const USUAL_KEYS = [
  "train/reward", "eval/reward", "eval/loss", "train/loss", "train/grad_norm", "train/entropy", "train/kl", "critic/explained_var",
  "train/mean_gen_tokens_per_sample", "timing/tokens_per_s", "memory/peak_bytes",
];
const RUN_COLOURS = ["#3fc5c0", "#f5a044", "#a77bf3", "#f2708f", "#4c8dff", "#a3c644", "#e879d6", "#9aa7bf"];

let charts = [];
const listed = (name, fallback) => JSON.parse(chosen(name)) ?? fallback;

export async function showCurves({ run, runs }) {
  const keys = listed("keys", USUAL_KEYS);
  const names = runs.map(({ name }) => name);
  const compared = names.filter((name) => name === run || listed("with", []).includes(name));
  const answers = await Promise.all(compared.map((name) => ask("curves", { run: name, keys: JSON.stringify(keys) })));
  if (!hasChanged("curves", [names, run, compared, keys, answers])) return;

  const colour = (name) => RUN_COLOURS[names.indexOf(name) % RUN_COLOURS.length];
  const toggle = (name) => choose({ with: JSON.stringify(names.filter((other) => other !== run && compared.includes(other) !== (other === name))) });
  const box = (name) => make("input", { type: "checkbox", checked: compared.includes(name), disabled: name === run, onchange: () => toggle(name) });
  byId("compared").replaceChildren(...names.map((name) => make("label", {}, box(name), swatch(colour(name)), name)));
  const others = [...new Set(answers.flatMap((answer) => answer.keys))].filter((key) => !keys.includes(key)).sort();
  fillSelect(byId("add-curve"), [["", "Add a metric…"], ...others.map((key) => [key, key])], "");

  charts.forEach((chart) => chart.destroy());
  const present = keys.filter((key) => answers.some(({ points }) => points[key]?.length));
  const remove = (key) => make("button", { className: "bare controls", ariaLabel: `Remove ${key}`, onclick: () => choose({ keys: JSON.stringify(keys.filter((other) => other !== key)) }) }, "×");
  const cards = present.map((key) => make("section", {}, make("div", { className: "title" }, make("h2", {}, key), remove(key)), make("div")));
  byId("charts").replaceChildren(...(cards.length > 0 ? cards : [make("p", { className: "quiet" }, "None of these metrics has been logged.")]));
  charts = present.map((key, index) => chart(cards[index].lastChild, key, compared.map((name, at) => ({ name, colour: colour(name), points: answers[at].points[key] ?? [] }))));
}

function chart(element, key, lines) {
  const format = key.endsWith("_bytes") ? size : figure;
  const describe = ({ data, cursor: { idx } }) => {
    const values = lines.flatMap(({ name, colour }, at) => (data[at + 1][idx] == null ? [] : [[swatch(colour), `${name}: ${format(data[at + 1][idx])}`]]));
    return idx == null ? [] : [[`step ${data[0][idx]}`], ...values];
  };
  const options = {
    width: element.clientWidth,
    height: 190,
    legend: { show: false },
    cursor: { y: false },
    scales: { x: { time: false } },
    axes: [axis({ size: 26, incrs: [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7].flatMap((ten) => [ten, 2 * ten, 5 * ten]) }), axis({ size: 62, values: (_, ticks) => ticks.map(format) })],
    series: [{}, ...lines.map(({ colour, points }) => ({ stroke: colour, width: 1.6, spanGaps: true, points: { show: points.length < 12, fill: colour } }))],
    plugins: [tooltip(describe)],
  };
  return new uPlot(options, uPlot.join(lines.map(({ points }) => [points.map(([step]) => step), points.map(([, value]) => value)])), element);
}

byId("add-curve").onchange = ({ target }) => choose({ keys: JSON.stringify([target.value, ...listed("keys", USUAL_KEYS)]) });
