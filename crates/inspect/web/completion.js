// One completion or episode in the Rollouts tab: its scores, and its text or its turns.

import { make, quiet } from "./dom.js";
import { asText, count, figure } from "./format.js";
import { route } from "./server.js";

export function pictures(run, paths) {
  const picture = (image) => {
    const source = route("image", { run, image });
    return make("a", { href: source, target: "_blank" }, make("img", { src: source, alt: "An image that the policy saw" }));
  };
  return paths.length > 0 && make("div", { className: "pictures" }, ...paths.map(picture));
}

/** `heading` has the `prompt` and the `images` that are shown above it already. */
export function completionRow(run, completion, heading) {
  const { sequences, extras } = completion;
  const branches = sequences.map((sequence, index) => {
    const title = sequences.length > 1 && make("h3", {}, `Branch ${index + 1} of ${sequences.length}`);
    const ownPrompt = sequences.length > 1 || sequence.prompt !== heading.prompt;
    return make(
      "div",
      { className: sequences.length > 1 ? "branch" : "" },
      title,
      ownPrompt && turn("prompt", sequence.prompt ?? ""),
      ...turns(sequence),
      pictures(run, sequence.images.filter((image) => !heading.images.includes(image))),
    );
  });
  const notes = Object.entries(extras).map(([name, value]) => make("p", { className: "quiet text" }, `${asText(name)}: ${asText(value)}`));
  return make("article", { className: "completion" }, scores(completion), make("div", {}, ...branches, ...notes));
}

function scores({ reward, group_reward: groupReward, rewards, tokens, sequences }) {
  // Within a group, the completions above the mean are reinforced, and those below it are discouraged.
  const isAverage = reward == null || Math.abs(reward - groupReward) < 1e-9;
  const className = isAverage ? "quiet" : reward > groupReward ? "good" : "bad";
  const isCutOff = sequences.some(({ finish_reason: reason }) => reason === "length");
  return make(
    "div",
    { className: "scores" },
    make("b", { className }, reward == null ? "unscored" : figure(reward)),
    ...Object.entries(rewards).map(([name, score]) => quiet(`${asText(name)} ${figure(score)}`)),
    quiet(`${count(tokens)} ${tokens === 1 ? "token" : "tokens"}`, isCutOff && make("span", { className: "warning" }, ", cut off")),
  );
}

function turns({ messages, text, turn_rewards: turnRewards }) {
  if (!messages) return [make("p", { className: "text" }, asText(text))];
  const rewards = [...turnRewards];
  return messages.map((message) => {
    const reward = message.role === "assistant" ? rewards.shift() : null;
    return turn(asText(message.role ?? ""), messageText(message), reward);
  });
}

function turn(role, text, reward) {
  const label = quiet(role, reward != null && make("b", {}, `reward ${figure(reward)}`));
  return make("div", { className: role === "assistant" ? "turn own" : "turn" }, label, make("p", { className: "text" }, asText(text)));
}

function messageText({ reasoning_content: reasoning, content, tool_calls: calls }) {
  const partText = (part) => part?.text ?? `[${part?.type}]`;
  const said = Array.isArray(content) && content.every((part) => part?.type) ? content.map(partText).join(" ") : content;
  const callText = (call) => `${call?.function?.name}(${asText(call?.function?.arguments ?? "")})`;
  const pieces = [reasoning, said, ...(Array.isArray(calls) ? calls.map(callText) : [])];
  return pieces.filter((piece) => piece != null && piece !== "").map(asText).join("\n");
}
