// One step's completions, by group, best first.

import { ask, byId, choose, chosen, figure, hasChanged, make, row, setUnlessTyping } from "./common.js";

// Control characters would be invisible, or would turn the text around.
const visible = (text) => text.replace(/[^\P{Cc}\n\t]|[\u202a-\u202e\u2066-\u2069]/gu, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);
const asText = (value) => visible(typeof value === "string" ? value : JSON.stringify(value));

export async function showRollouts({ run }) {
  const all = await ask("rollouts", chosen("step") ? { run, last: chosen("step") } : { run });
  const search = chosen("search") ?? "";
  setUnlessTyping(byId("rollout-step"), all[0]?.step ?? "");
  setUnlessTyping(byId("search"), search);
  if (!hasChanged("rollouts", [all, search])) return;
  const matches = (rollout) => asText([rollout.prompt, rollout.text, rollout.messages]).toLowerCase().includes(search.toLowerCase());
  byId("rollout-count").textContent = all.length > 0 ? `${all.filter(matches).length} of ${all.length} logged, from weight version ${all[0].weight_version}` : "None is logged; see log.rollouts.";
  const groups = [...Map.groupBy(all, ({ group }) => group).values()].filter((group) => group.some(matches));
  byId("groups").replaceChildren(...groups.map((group) => card(group, matches)));
}

function card(group, matches) {
  const rewards = group.map(({ reward }) => reward).filter((reward) => reward != null);
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  const line = ({ reward, tokens, finish_reason: ending, text, messages, extras }) => {
    const turns = messages?.map(({ role, content, tool_calls: calls }) => make("p", {}, make("b", { className: "quiet" }, `${asText(role)}: `), asText(content ?? ""), calls && asText(calls)));
    return row(
      make("b", { className: reward == null || Math.abs(reward - mean) < 1e-9 ? "quiet" : reward > mean ? "good" : "bad" }, reward == null ? "unscored" : figure(reward)),
      make("span", { className: "quiet" }, `${tokens} tokens${ending === "length" ? ", cut off" : ""}`),
      make("div", { className: "text" }, ...(turns ?? [asText(text)]), extras && make("p", { className: "quiet" }, asText(extras))),
    );
  };
  const best = group.filter(matches).sort((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  return make("section", {}, make("h2", { className: "text" }, asText(group[0].prompt ?? `Group ${group[0].group}`)), make("table", {}, ...best.map(line)));
}

byId("rollout-step").onchange = ({ target }) => choose({ step: target.value });
byId("search").oninput = ({ target }) => choose({ search: target.value });
byId("latest-rollouts").onclick = () => choose({ step: null });
