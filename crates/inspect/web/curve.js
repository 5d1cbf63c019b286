// The chart of one metric over steps, with a line for each run.

import { LiveChart, axis, tooltip, zoom } from "./charts.js";
import { swatch, theme } from "./dom.js";
import { figure, stepRange } from "./format.js";

const STEP_TICKS = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
/** A line with fewer points shows them, since a lone point would otherwise be invisible. */
const FEW_POINTS = 16;
const FEW_RUNS = 3;

const middle = ([first, last]) => (first + last) / 2;

export class CurveChart {
  #chart;
  #format;
  #zoomTo;
  #buckets = [];
  #lines = [];

  /** `format` writes a value. `zoomTo` is given a range of steps, or null, and may be left out. */
  constructor(element, format, zoomTo) {
    this.#chart = new LiveChart(element);
    this.#format = format;
    this.#zoomTo = zoomTo;
  }

  /**
   * `buckets` has the first and the last step of each point. Each of `lines` has a run's `name` and `colour`, its `mean`
   * in each bucket, and, where a bucket is several steps, its `least` and `most`. `not_finite` lists the buckets
   * in which a value was NaN or infinite.
   */
  show(buckets, lines) {
    this.#buckets = buckets;
    this.#lines = lines;
    this.#chart.show({
      layout: lines.map(({ colour }) => colour),
      options: () => this.#options(),
      content: [buckets, lines],
      data: [buckets.map(middle), ...lines.map(({ mean }) => mean)],
    });
  }

  remove() {
    this.#chart.remove();
  }

  #options() {
    const hasFewPoints = (chart, series) => chart.data[series].filter((value) => value != null).length < FEW_POINTS;
    // Thin lines hide less of each other, and are much quicker to draw.
    const width = this.#lines.length > FEW_RUNS ? 1 : 1.6;
    const seriesOf = ({ colour }) => ({ stroke: colour, width, spanGaps: true, points: { show: hasFewPoints, fill: colour } });
    // Ticks are round numbers, and three digits could round them to uneven ones.
    const tickText = this.#format === figure ? (tick) => String(Number(tick.toPrecision(10))) : this.#format;
    return {
      height: 190,
      cursor: { y: false },
      scales: { x: { time: false, range: () => this.#stepRange() }, y: { range: () => this.#valueRange() } },
      axes: [axis({ size: 26, incrs: STEP_TICKS }), axis({ size: 66, values: (_, ticks) => ticks.map(tickText) })],
      series: [{}, ...this.#lines.map(seriesOf)],
      plugins: [tooltip((chart, x) => this.#describe(chart, x)), ...(this.#zoomTo ? [zoom(this.#zoomTo)] : [])],
      hooks: { drawAxes: [(chart) => this.#drawExtremes(chart)], draw: [(chart) => this.#drawNotFinite(chart)] },
    };
  }

  #stepRange() {
    const first = this.#buckets[0][0];
    return [first, Math.max(this.#buckets.at(-1)[1], first + 1)];
  }

  #valueRange() {
    const values = this.#lines.flatMap(({ mean, least, most }) => [...mean, ...least, ...most]).filter((value) => value != null);
    if (values.length === 0) return [0, 1];
    const least = values.reduce((a, b) => Math.min(a, b));
    const most = values.reduce((a, b) => Math.max(a, b));
    return uPlot.rangeNum(least, most, 0.1, true);
  }

  /** A pale band behind each line reaches from the least to the most of each bucket. */
  #drawExtremes(chart) {
    const { ctx, bbox } = chart;
    ctx.save();
    ctx.clip(new Path2D(`M${bbox.left} ${bbox.top}h${bbox.width}v${bbox.height}h${-bbox.width}z`));
    ctx.globalAlpha = 0.22 / Math.sqrt(this.#lines.length);
    for (const { colour, least, most } of this.#lines) {
      ctx.fillStyle = colour;
      least.forEach((value, index) => {
        if (value == null) return;
        const [first, last] = this.#buckets[index];
        const left = chart.valToPos(first - 0.5, "x", true);
        const top = chart.valToPos(most[index], "y", true);
        ctx.fillRect(left, top, chart.valToPos(last + 0.5, "x", true) - left, chart.valToPos(value, "y", true) - top);
      });
    }
    ctx.restore();
  }

  /** A red mark at the top stands for a value that cannot be drawn. */
  #drawNotFinite(chart) {
    const { ctx, bbox } = chart;
    ctx.save();
    ctx.fillStyle = theme("bad");
    for (const index of this.#lines.flatMap((line) => line.not_finite)) {
      const x = chart.valToPos(middle(this.#buckets[index]), "x", true);
      ctx.fillRect(x - devicePixelRatio, bbox.top, 2 * devicePixelRatio, 12 * devicePixelRatio);
    }
    ctx.restore();
  }

  /** The values in the bucket nearest to `x` that has any. A held-out metric has none in most. */
  #describe(chart, x) {
    const distance = (index) => Math.abs(middle(this.#buckets[index]) - chart.posToVal(x, "x"));
    const hasValue = (line, index) => line.mean[index] != null || line.not_finite.includes(index);
    const filled = [...this.#buckets.keys()].filter((index) => this.#lines.some((line) => hasValue(line, index)));
    if (filled.length === 0) return [];
    const index = filled.reduce((nearest, other) => (distance(other) < distance(nearest) ? other : nearest));
    const lineOf = ({ name, colour, mean, least, most, not_finite: notFinite }) => {
      const spread = least[index] !== most[index] ? ` (${this.#format(least[index])} to ${this.#format(most[index])})` : "";
      const facts = [mean[index] != null && `${this.#format(mean[index])}${spread}`, notFinite.includes(index) && "not finite"];
      return [swatch(colour), `${name}: ${facts.filter(Boolean).join(", and ")}`];
    };
    return [[stepRange(...this.#buckets[index])], ...this.#lines.filter((line) => hasValue(line, index)).map(lineOf)];
  }
}
