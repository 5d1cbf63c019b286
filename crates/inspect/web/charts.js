// What all charts share: axes, a tooltip, zooming, and updating in place.

import { byId, make, theme } from "./dom.js";

/** A shorter drag is taken for a click. */
const LEAST_DRAG_PIXELS = 6;

export function axis(options) {
  const grid = { stroke: theme("line"), width: 1 };
  return { stroke: theme("quiet"), font: "11px system-ui", grid, ticks: { show: false }, ...options };
}

/** A uPlot plugin that shows, beside the pointer, the lines that `describe` gives. They follow new data too. */
export function tooltip(describe) {
  const box = byId("tooltip");
  let pointer = null;
  const show = (chart) => {
    if (!pointer) return;
    const lines = describe(chart, pointer.offsetX, pointer.offsetY);
    box.replaceChildren(...lines.map((line) => make("div", {}, ...line)));
    box.hidden = lines.length === 0;
    box.style.left = `${Math.max(0, Math.min(pointer.clientX + 14, innerWidth - box.offsetWidth - 8))}px`;
    box.style.top = `${Math.max(0, Math.min(pointer.clientY + 14, innerHeight - box.offsetHeight - 8))}px`;
  };
  const hide = () => {
    if (pointer) box.hidden = true;
    pointer = null;
  };
  const init = (chart) => {
    chart.over.addEventListener("mouseleave", hide);
    chart.over.addEventListener("mousemove", ({ clientX, clientY }) => {
      const { left, top } = chart.over.getBoundingClientRect();
      pointer = { clientX, clientY, offsetX: clientX - left, offsetY: clientY - top };
      show(chart);
    });
  };
  return { hooks: { init, draw: show, destroy: hide } };
}

/**
 * A uPlot plugin that gives `zoomTo` the range that is dragged over, or null for a double-click.
 * The chart does not zoom itself, since its range comes from the address.
 */
export function zoom(zoomTo) {
  const opts = (_chart, options) => {
    options.cursor = { ...options.cursor, drag: { setScale: false }, bind: { dblclick: () => () => zoomTo(null) } };
  };
  const setSelect = (chart) => {
    const { left, width } = chart.select;
    if (width >= LEAST_DRAG_PIXELS) zoomTo([chart.posToVal(left, "x"), chart.posToVal(left + width, "x")]);
    chart.setSelect({ left: 0, width: 0 }, false);
  };
  return { opts, hooks: { setSelect } };
}

/** A chart in `element` that lasts across refreshes. */
export class LiveChart {
  #element;
  #plot = null;
  #layout = null;
  #content = null;

  constructor(element) {
    this.#element = element;
  }

  /**
   * `layout` is all that `options()` depends on, and only a change in it makes a new chart.
   * `content` is all that is drawn, and `data` is the part of it that uPlot takes.
   */
  show({ layout, options, content, data }) {
    const width = this.#element.clientWidth;
    const newLayout = JSON.stringify([layout, theme("page")]);
    const newContent = JSON.stringify(content);
    if (newLayout !== this.#layout) {
      this.remove();
      this.#plot = new uPlot({ width, legend: { show: false }, ...options() }, data, this.#element);
    } else if (newContent !== this.#content) {
      this.#plot.setData(data);
    }
    if (width !== this.#plot.width) this.#plot.setSize({ width, height: this.#plot.height });
    this.#layout = newLayout;
    this.#content = newContent;
  }

  remove() {
    this.#plot?.destroy();
    this.#plot = null;
    this.#layout = null;
  }
}
