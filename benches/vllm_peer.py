"""Sets Tidepool's generation beside that of a running vLLM server, on the same batches."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

from report import Check
from speed import Trial, measure_tidepool
from workloads import COMPLETIONS_PER_PROMPT

LEAST_SPEEDUP = 2.0
TIMEOUT_S = 1800


def check_vllm(trial: Trial, url: str) -> list[Check]:
    workload = trial.workload
    with trial.data.open(encoding="utf-8") as lines:
        rows = itertools.islice(lines, (trial.num_steps + 1) * workload.prompts_per_step)
        prompts = [json.loads(row)[workload.prompt_column] for row in rows]
    *batches, spare = (
        prompts[start : start + workload.prompts_per_step]
        for start in range(0, len(prompts), workload.prompts_per_step)
    )
    # Its first requests also pay for compiling the sampler.
    _generate(url, trial.model, spare, 4)
    started = time.perf_counter()
    num_tokens = sum(_generate(url, trial.model, batch, workload.max_new_tokens) for batch in batches)
    theirs = num_tokens / (time.perf_counter() - started)
    figures = measure_tidepool(trial, {"checkpoint.at_end": False})
    ours = figures.num_completion_tokens / (figures.timing["prompts_s"] + figures.timing["generate_s"])
    result = f"{ours / theirs:.2f}x ({ours:.0f} against {theirs:.0f} tokens/s)"
    measure = f"Generating `{workload.name}` batches, against vLLM"
    return [Check(measure, result, f"{LEAST_SPEEDUP:g}x", ours / theirs >= LEAST_SPEEDUP)]


def _generate(url: str, model: str, prompts: list[str], max_tokens: int) -> int:
    def complete(prompt: str) -> int:
        sampling = {"n": COMPLETIONS_PER_PROMPT, "max_tokens": max_tokens, "temperature": 1, "top_p": 1, "top_k": 0}
        body = json.dumps({"model": model, "messages": [{"role": "user", "content": prompt}]} | sampling).encode()
        request = Request(f"{url.rstrip('/')}/v1/chat/completions", body, {"Content-Type": "application/json"})
        with urlopen(request, timeout=TIMEOUT_S) as reply:
            return int(json.load(reply)["usage"]["completion_tokens"])

    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(complete, prompts))
