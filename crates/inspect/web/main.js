// Keeps the page up to date with its address and with the run.
//
// A tab's function asks the server for what it needs, and returns a function that draws it. The answer to an
// address that has changed in the meantime is thus never drawn.

import { BadInput, choose, chosen, settle } from "./address.js";
import { slotsFor } from "./compared.js";
import { showCurves } from "./curves.js";
import { byId, fillSelect, make, setText, showEach } from "./dom.js";
import { asText } from "./format.js";
import { showMemory } from "./memory.js";
import { showRollouts } from "./rollouts.js";
import { LostConnection, ask } from "./server.js";
import { showSettings } from "./settings.js";

const TABS = new Map([
  ["memory", showMemory],
  ["curves", showCurves],
  ["rollouts", showRollouts],
  ["settings", showSettings],
]);
const COMPARING_TABS = ["curves", "settings"];
const REFRESH_MS = 2000;
/** The list of runs is quick to make, so a server that takes longer over it counts as lost. */
const RUNS_PATIENCE_MS = 10_000;
/** The parts of the address that mean something only in one run. */
const OF_ONE_RUN = ["device", "last", "seconds", "step", "page", "follow", "steps"];

let lastAnswered = null;
/** The run whose status and health messages are on the page. */
let standingRun = null;
/** For each tab, the run whose figures it holds. */
const drawnRuns = new Map();

async function update() {
  const { runs, newest } = await ask("runs", {}, RUNS_PATIENCE_MS);
  if (chosen("run") === null) settle({ run: newest });
  const address = location.hash;
  const run = chosen("run");
  const tab = TABS.has(chosen("tab")) ? chosen("tab") : "memory";
  showChoices(runs, run, tab);
  if (run !== drawnRuns.get(tab)) document.body.className = "blank";
  if (run !== standingRun) showStatus("loading", "");

  const state = { run, runs, ...(await updateStanding(run, runs)) };
  const draw = await TABS.get(tab)(state);
  if (address !== location.hash) return;
  showProblem("");
  document.body.className = "";
  drawnRuns.set(tab, run);
  lastAnswered = new Date();
  draw();
}

/** Shows the status and the health messages of `run`, and returns its snapshot. */
async function updateStanding(run, runs) {
  standingRun = run;
  try {
    if (run === null) throw new Error("no run is left in the folders");
    if (!runs.includes(run)) throw new Error(`there is no run ${run}; choose another`);
    const answer = await ask("snapshot", { run });
    const { status, health } = answer.snapshot;
    // The headline starts with the status, which has a place of its own here.
    showStatus(status, answer.headline.slice(status.length).replace(/^,/, "").trim(), health);
    return answer;
  } catch (error) {
    if (!(error instanceof LostConnection)) showStatus("unavailable", "");
    throw error;
  }
}

function showChoices(runs, run, tab) {
  const options = runs.map((name) => [name, name]);
  if (run !== null && !runs.includes(run)) options.push([run, `${run} (gone)`]);
  fillSelect(byId("run"), options, run);
  document.title = `${run ?? "No run"} · Tidepool`;
  for (const name of TABS.keys()) byId(name).hidden = name !== tab;
  for (const button of document.querySelectorAll("nav button")) button.ariaCurrent = button.dataset.tab === tab;
  byId("compared").hidden = !COMPARING_TABS.includes(tab);
}

function showStatus(status, headline, healthMessages = []) {
  byId("status").className = `pill ${status}`;
  setText(byId("status"), status);
  setText(byId("headline"), asText(headline));
  byId("health").hidden = healthMessages.length === 0;
  showEach(byId("health-messages"), healthMessages, (message) => make("li", {}, asText(message)));
}

function showProblem(message) {
  setText(byId("error"), asText(message));
  byId("error").hidden = message === "";
}

function showFailure(error) {
  if (error instanceof LostConnection) {
    const age = lastAnswered ? ` What you see is from ${lastAnswered.toLocaleTimeString()}.` : "";
    showProblem(`The dashboard's server does not answer.${age}`);
    byId("status").className = "pill offline";
    setText(byId("status"), "offline");
    document.body.classList.add("stale");
    return;
  }
  showProblem(error instanceof BadInput ? error.message : `This cannot be shown: ${error.message}`);
  // What was drawn before belongs to another view, or is out of date.
  document.body.className = "blank";
}

let isUpdating = false;
let isOutdated = false;

/** One update runs at a time. Any number of requests during it lead to one more. */
async function refresh() {
  isOutdated = true;
  if (isUpdating) return;
  isUpdating = true;
  document.body.ariaBusy = true;
  while (isOutdated) {
    isOutdated = false;
    await update().catch(showFailure);
  }
  document.body.ariaBusy = false;
  isUpdating = false;
}

function chooseRun(run) {
  choose({ run, with: slotsFor(run, chosen("run")), ...Object.fromEntries(OF_ONE_RUN.map((name) => [name, null])) });
}

byId("run").onchange = ({ target }) => chooseRun(target.value);
for (const button of document.querySelectorAll("nav button")) button.onclick = () => choose({ tab: button.dataset.tab });
for (const event of ["hashchange", "resize"]) addEventListener(event, refresh);
setInterval(() => document.hidden || isUpdating || refresh(), REFRESH_MS);
refresh();
