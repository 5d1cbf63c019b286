import re

from datasets import Dataset

import tidepool

numbers = re.compile(r"\d+")
rows = Dataset.from_list([{"prompt": f"Add {a} and {b}.", "answer": a + b} for a in range(1, 50) for b in range(1, 50)])
policy = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "optimizer": {"lr": 3e-6}}
data = {"train": rows, "eval_fraction": 0.08}
rewards = [lambda solution_str, ground_truth: numbers.findall(solution_str)[-1:] == [str(ground_truth)]]

run = tidepool.train(policy=policy, data=data, rewards=rewards, rollout={"max_new_tokens": 12}, steps=30)
print("held-out accuracy:", run.metrics[-1]["eval/reward"])
