import { ask, byId, choose, chosen, fillSelect } from "./common.js";
import { showCurves } from "./curves.js";
import { showMemory } from "./memory.js";
import { showRollouts } from "./rollouts.js";

const TABS = new Map([["memory", showMemory], ["curves", showCurves], ["rollouts", showRollouts]]);
const REFRESH_MS = 2000;

async function show() {
  const runs = await ask("runs");
  const run = (runs.find(({ name }) => name === chosen("run")) ?? runs.at(-1)).name;
  const tab = TABS.has(chosen("tab")) ? chosen("tab") : "memory";
  fillSelect(byId("run"), runs.map(({ name }) => [name, name]), run);
  for (const name of TABS.keys()) byId(name).hidden = name !== tab;
  for (const button of document.querySelectorAll("nav button")) button.ariaCurrent = button.dataset.tab === tab;

  const state = await ask("snapshot", { run });
  const { status } = state.snapshot;
  Object.assign(byId("status"), { textContent: status, className: `pill ${status}` });
  byId("headline").textContent = state.headline.slice(status.length).replace(/^,/, "");
  document.title = `${run} · Tidepool`;
  await TABS.get(tab)({ run, runs, ...state });
}

// One at a time, so that an old answer never replaces a newer one.
let queue = Promise.resolve();

function refresh() {
  const report = (message) => Object.assign(byId("error"), { textContent: message, hidden: !message });
  queue = queue.then(show).then(() => report(""), (error) => report(`Cannot update: ${error.message}`));
  return queue;
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

byId("run").onchange = ({ target }) => choose({ run: target.value, last: null, step: null });
for (const button of document.querySelectorAll("nav button")) button.onclick = () => choose({ tab: button.dataset.tab });
for (const event of ["hashchange", "resize"]) addEventListener(event, refresh);
keepRefreshing();
