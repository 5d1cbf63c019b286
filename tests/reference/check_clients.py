"""Other projects' own clients and readers, pointed at Tidepool. The first argument names the check."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import openai
import pandas
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from parquet import verl_row


def write_parquet(gsm8k: str) -> None:
    rows = [json.loads(line) for line in Path(gsm8k).read_text().splitlines()]
    answers = [row["answer"].split("#### ")[1].replace(",", "") for row in rows]
    rows = [
        verl_row("openai/gsm8k", row["question"], answers[index], {"index": index}) for index, row in enumerate(rows)
    ]
    pandas.DataFrame(rows).to_parquet("pandas.parquet")
    datasets.Dataset.from_list(rows).to_parquet("datasets.parquet")


def check_tensorboard(folder: str) -> None:
    events = EventAccumulator(f"{folder}/tensorboard", size_guidance={"tensors": 0}).Reload()
    rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    for key in {key for row in rows for key in row} - {"step"}:
        expected, found = [(row["step"], row[key]) for row in rows if key in row], events.Scalars(key)
        assert [one.step for one in found] == [step for step, _ in expected], key
        assert all(
            abs(one.value - value) <= 1e-6 * abs(value) for one, (_, value) in zip(found, expected, strict=True)
        ), key
    assert [one.step for one in events.Tensors("samples")] == [row["step"] for row in rows[1:]]
    assert b"labels: first, try" in events.Tensors("run")[0].tensor_proto.string_val[0]
    print(f"TensorBoard read {len(events.Tags()['scalars'])} curves of {len(rows)} steps")


def check_openai(url: str) -> None:
    client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
    model = client.models.list().data[0].id

    def chat(number: int, **options: object) -> openai.types.chat.ChatCompletion:
        messages = [{"role": "user", "content": f"Add {number} and 2."}]
        return client.chat.completions.create(
            model=model, messages=messages, seed=number, **{"max_tokens": 24} | options
        )

    def streamed(number: int) -> str:
        chunks = list(chat(number, stream=True, stream_options={"include_usage": True}))
        assert chunks[-2].choices[0].finish_reason and chunks[-1].usage.completion_tokens == len(chunks) - 1
        return "".join(chunk.choices[0].delta.content for chunk in chunks[:-1])

    def leave(number: int) -> None:
        with chat(number, stream=True, max_tokens=200, n=16) as stream:
            next(stream)

    alone = [chat(number).choices[0].message.content for number in range(32)]
    with ThreadPoolExecutor(64) as pool:
        leavers = pool.map(leave, range(32))
        assert list(pool.map(streamed, range(32))) == alone
        list(leavers)
    choice = chat(1, temperature=0, logprobs=True, top_logprobs=3, extra_body={"return_token_ids": True}).choices[0]
    assert all(
        one.logprob == one.top_logprobs[0].logprob > one.top_logprobs[2].logprob for one in choice.logprobs.content
    )
    again = client.completions.create(
        model=model, prompt=choice.prompt_token_ids, temperature=0, max_tokens=24, logprobs=1
    )
    assert again.choices[0].text == choice.message.content and len(again.choices[0].logprobs.tokens) == len(
        choice.token_ids
    )
    try:
        client.with_options(api_key="wrong").models.list()
    except openai.AuthenticationError:
        print("32 concurrent streams equalled 32 single requests, while 32 clients left")
    else:
        sys.exit("a wrong key was accepted")


if __name__ == "__main__":
    {"parquet": write_parquet, "tensorboard": check_tensorboard, "openai": check_openai}[sys.argv[1]](sys.argv[2])
