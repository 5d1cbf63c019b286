"""A fixed batch of scored completions, shaped to exercise prefix sharing."""

import statistics
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from prompts import Prompt, conversation

SYSTEM = "You are a helpful assistant."
ADVANTAGE_EPSILON = 1e-6


@dataclass(frozen=True)
class Answer:
    text: str
    reward: float
    stopped: bool = True
    """Whether the stop token follows the text, as it does unless the length limit cut it."""


GROUPS = {
    # Two identical completions, and a third that parts from them late.
    "Add 15 and 34.": [
        Answer("The sum is 49.", 1.0),
        Answer("The sum is 49.", 1.0),
        Answer("The sum is 48.", 0.0),
        Answer("", -0.25),
    ],
    # Equal rewards: no gradient, but these tokens still count in the denominator.
    "Add 6 and 27.": [
        Answer("33", 1.0),
        Answer("6 + 27 = 33", 1.0),
        Answer("The sum is 33.", 1.0),
        Answer("33.", 1.0),
    ],
    # The first completion is a prefix of the second, and their advantages differ in sign.
    "Add 140 and 45.": [
        Answer("140 + 45 = 18", 0.0, stopped=False),
        Answer("140 + 45 = 185, so 185.", 1.0),
        Answer("185", 0.75),
        Answer("You add 140 and 45 and", 0.125, stopped=False),
    ],
}


@dataclass(frozen=True)
class Rollout:
    group: int
    prompt_ids: list[int]
    completion_ids: list[int]
    reward: float
    advantage: float


def make_rollouts(tokenizer: PreTrainedTokenizerBase) -> list[Rollout]:
    rollouts = []
    for group, (question, answers) in enumerate(GROUPS.items()):
        prompt = conversation(system=SYSTEM, user=question) if tokenizer.chat_template else f"{SYSTEM}\n{question}\n"
        prompt_ids = Prompt(prompt).encode(tokenizer)
        rewards = [answer.reward for answer in answers]
        mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
        for answer in answers:
            completion_ids = tokenizer.encode(answer.text, add_special_tokens=False)
            if answer.stopped:
                completion_ids.append(tokenizer.eos_token_id)
            advantage = (answer.reward - mean) / (deviation + ADVANTAGE_EPSILON)
            rollouts.append(Rollout(group, prompt_ids, completion_ids, answer.reward, advantage))
    return rollouts
