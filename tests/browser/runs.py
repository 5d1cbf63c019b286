"""Makes run folders: by training a tiny model, or by rewriting the files of such a run."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

ENGINE = os.environ["TIDEPOOL_ENGINE"]
TESTS = Path(__file__).resolve().parent.parent
CONFIG = {
    "policy": {"model": str(TESTS / "fixtures/models/llama"), "precision": "F32", "optimizer": {"lr": 1e-3}},
    "data": {"train": ["builtin:sums/train.jsonl"]},
    "rewards": [{"name": "regex", "args": {"pattern": "[0-9]"}}],
    "rollout": {"prompts_per_step": 4, "completions_per_prompt": 4, "max_new_tokens": 12},
    "devices": {"kind": "Cpu", "threads": 1, "offload": ["optimizer_state"]},
    "log": {"rollouts": "All"},
}
SLOW_REWARD = """
import time

def score(completions, **columns):
    time.sleep(0.3)
    return [len(str(completion)) % 3 for completion in completions]
"""


def _command(folder, settings):
    config = folder.with_suffix(".json")
    config.write_text(json.dumps(CONFIG))
    return [ENGINE, "run", config, "--out", folder, *(f"--set={setting}" for setting in settings)]


def train(folder, *settings):
    subprocess.run(_command(folder, settings), check=True, capture_output=True)
    return folder


def start_training(folder):
    """Returns once the run has logged a few steps."""
    reward = folder.with_suffix(".py")
    reward.write_text(SLOW_REWARD)
    settings = ["steps=100000", f'rewards=[(name: "python", args: (file: "{reward}"))]']
    process = subprocess.Popen(_command(folder, settings), stderr=subprocess.DEVNULL)
    metrics = folder / "metrics.jsonl"
    while not metrics.exists() or metrics.read_text().count("\n") < 6:
        assert process.poll() is None, "the run has ended"
        time.sleep(0.1)
    return process


def copy_run(runs, name):
    return Path(shutil.copytree(runs / "1", runs / name))


def write_log(path, lines):
    path.write_text("".join(json.dumps(line, separators=(",", ":"), ensure_ascii=False) + "\n" for line in lines))


def change_snapshot(run, change):
    path = run / "inspect/snapshot.json"
    snapshot = json.loads(path.read_text())
    change(snapshot)
    path.write_text(json.dumps(snapshot))


def rollout(step, group, text, reward, **others):
    line = {"step": step, "group": group, "prompt": f"Question {group}", "answer": "49", "completion_ids": [1, 2]}
    return line | {"text": text, "reward": reward, "rewards": {"correct": reward}} | others
