// The Rollouts tab: the completions of one step, or those of one prompt in every step.

import { adjust, choose, chosen, chosenNumber, settle } from "./address.js";
import { completionRow, pictures } from "./completion.js";
import { CurveChart } from "./curve.js";
import { byId, fillSelect, make, quiet, setText, setUnlessTyping, showEach, theme } from "./dom.js";
import { asText, count, figure } from "./format.js";
import { ask } from "./server.js";

const ORDERS = [
  ["group", "By group"],
  ["best", "Highest reward"],
  ["worst", "Lowest reward"],
  ["longest", "Longest"],
  ["shortest", "Shortest"],
];

const trend = new CurveChart(byId("trend-chart"), figure);

export async function showRollouts({ run }) {
  const search = chosen("search") ?? "";
  const sort = ORDERS.some(([order]) => order === chosen("sort")) ? chosen("sort") : "group";
  setUnlessTyping(byId("search"), search);
  if (chosen("step") !== null) setUnlessTyping(byId("rollout-step"), chosen("step"));
  fillSelect(byId("sort"), ORDERS, sort);
  const wanted = chosenNumber("step", "A step");
  const follow = chosenNumber("follow", "The completion to follow");
  byId("rollout-steps").hidden = follow !== null;
  byId("unfollow").hidden = follow === null;
  const answer = await ask("rollouts", { run, last: wanted, follow, search, sort, page: chosenNumber("page", "A page") });
  return () => {
    byId("no-rollouts").hidden = answer !== null;
    byId("logged-rollouts").hidden = answer === null;
    if (answer === null) return;
    const { step, page } = answer;
    // A live run's next step must not replace the one that is being read.
    if (wanted === null) settle({ step: step.step });
    setUnlessTyping(byId("rollout-step"), wanted ?? step.step);
    showSteps(step);
    setText(byId("rollout-count"), describe(answer, wanted ?? step.step, follow !== null));
    showTrend(follow === null ? null : page.step_rewards);
    showEach(byId("groups"), cardsOf(run, page.entries, follow === null), makeCard);
    showPages(page);
  };
}

const goToStep = (step) => choose({ step, page: null, follow: null });

function showSteps({ earlier, later, latest }) {
  Object.assign(byId("earlier-rollouts"), { disabled: earlier === null, onclick: () => goToStep(earlier) });
  Object.assign(byId("later-rollouts"), { disabled: later === null, onclick: () => goToStep(later) });
  byId("latest-rollouts").onclick = () => goToStep(latest);
  setText(byId("latest-rollouts"), `Latest (${latest})`);
}

function describe({ step: { step }, page, mostFollowed }, wanted, isFollowing) {
  const { logged, found, step_rewards: rewards } = page;
  const share = found === logged ? count(logged) : `${count(found)} of ${count(logged)}`;
  if (isFollowing) {
    const steps = rewards.length === 1 ? "one step" : `${count(rewards.length)} steps`;
    return `${share} logged for this prompt, in ${steps}.${logged >= mostFollowed ? " Earlier steps are left out." : ""}`;
  }
  const detour = wanted === step ? "" : `Step ${wanted} has none. `;
  // A run may log only some of a step's groups, so this need not be the step's own mean.
  return `${detour}${share} logged in step ${step}. Those that are logged have a mean reward of ${figure(rewards[0]?.[1])}.`;
}

function showTrend(rewards) {
  byId("trend").hidden = !(rewards?.length > 1);
  if (byId("trend").hidden) return;
  const line = { name: "mean reward", colour: theme("accent"), mean: rewards.map(([, reward]) => reward), least: [], most: [], not_finite: [] };
  trend.show(rewards.map(([step]) => [step, step]), [line]);
}

function showPages({ number, pages }) {
  byId("pages").hidden = pages === 1;
  setText(byId("page-number"), `Page ${count(number)} of ${count(pages)}`);
  const turnTo = (page) => () => {
    choose({ page });
    scrollTo(0, 0);
  };
  Object.assign(byId("previous-page"), { disabled: number === 1, onclick: turnTo(number - 1) });
  Object.assign(byId("next-page"), { disabled: number === pages, onclick: turnTo(number + 1) });
}

/** Neighbouring completions of one group share a card. */
function cardsOf(run, entries, canFollow) {
  const cards = [];
  for (const entry of entries) {
    const last = cards.at(-1)?.entries[0];
    if (last?.step === entry.step && last.group === entry.group) cards.at(-1).entries.push(entry);
    else cards.push({ run, canFollow, entries: [entry] });
  }
  return cards;
}

function makeCard({ run, canFollow, entries }) {
  const { step, group, source, answer, index, weight_version: version, group_reward: reward, sequences } = entries[0];
  const isInAll = (image) => entries.every((entry) => entry.sequences[0].images.includes(image));
  const heading = { prompt: sequences[0].prompt, images: sequences[0].images.filter(isInAll) };
  const facts = [`step ${step}`, `group ${group}`, source, `mean reward ${figure(reward)}`, `weight version ${version}`];
  const onclick = () => choose({ step, follow: index, page: null, search: null });
  const answers = answer != null && [answer].flat().map(asText).join(" or ");
  const task = make(
    "div",
    { className: "task" },
    make("h2", { className: "text" }, asText(heading.prompt ?? "")),
    pictures(run, heading.images),
    answers && make("p", { className: "answer" }, quiet("answer "), make("span", { className: "text" }, answers)),
    quiet(facts.filter(Boolean).map(asText).join(" · ")),
    canFollow && heading.prompt !== null && make("button", { onclick }, "Follow this prompt"),
  );
  return make("section", { className: "group" }, task, make("div", {}, ...entries.map((entry) => completionRow(run, entry, heading))));
}

byId("rollout-step").onchange = ({ target }) => goToStep(target.value);
byId("search").oninput = ({ target }) => adjust({ search: target.value, page: null });
byId("sort").onchange = ({ target }) => choose({ sort: target.value, page: null });
byId("unfollow").onclick = () => choose({ follow: null, page: null });
