// The Settings tab: the compared runs' settings and results, side by side.

import { choose, chosen } from "./address.js";
import { showCompared } from "./compared.js";
import { byId, make, showEach, swatch } from "./dom.js";
import { asText, formatOf } from "./format.js";
import { ask } from "./server.js";

export async function showSettings(state) {
  const compared = showCompared(state);
  // A lone run differs from nothing.
  const isAlone = compared.length === 1;
  const showsAll = isAlone || chosen("all") === "true";
  const { runs, settings, results } = await ask("settings", { runs: compared.map(({ name }) => name), all: showsAll });
  return () => {
    Object.assign(byId("all-settings"), { checked: showsAll, disabled: isAlone });
    byId("same-settings").hidden = settings.length > 0;
    showTable(byId("setting-table"), compared, settings.map(settingRow));
    showTable(byId("result-table"), compared, [
      { label: "status", cells: runs.map(({ status }) => status) },
      { label: "step", cells: runs.map(({ step }) => String(step)) },
      ...results.map(resultRow),
    ]);
  };
}

function resultRow({ metric, statistic, values }) {
  const cells = values.map((value) => (typeof value === "string" ? value : formatOf(metric)(value)));
  return { label: `${metric}, ${statistic}`, cells };
}

function settingRow({ setting, values }) {
  const cells = values.map((value) => (value == null ? "–" : asText(value)));
  return { label: setting, cells, differs: new Set(cells).size > 1 };
}

function showTable(table, compared, rows) {
  table.hidden = rows.length === 0;
  const heading = ({ name, colour }) => make("th", { scope: "col" }, swatch(colour), name);
  showEach(table.tHead, [compared], () => make("tr", {}, make("td"), ...compared.map(heading)));
  showEach(table.tBodies[0], rows, ({ label, cells, differs }) => {
    const values = cells.map((cell) => make("td", { className: "text" }, cell));
    return make("tr", { className: differs ? "differs" : "" }, make("th", { scope: "row" }, label), ...values);
  });
}

byId("all-settings").onchange = ({ target }) => choose({ all: target.checked || null });
