"""Layouts of data sets on the hub, and the splits and rows that `load_dataset` gives for them from a local server.

Each file holds one row, whose prompt is the file's path. So the rows say which files were read, and in what order.
"""

import gzip
import io
import json
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import pyarrow
import pyarrow.parquet
import yaml

from local_hub import Repository, serve

Config = dict[str, Any]


@dataclass
class Layout:
    # Separated by commas.
    paths: str
    configs: list[Config] = field(default_factory=list)
    card_file: str = "README.md"

    def files(self) -> list[str]:
        return self.paths.split(", ")

    def cards(self) -> dict[str, str]:
        if not self.configs:
            return {}
        text = yaml.safe_dump({"license": "mit", "configs": self.configs}, sort_keys=False)
        return {self.card_file: f"---\n{text}---\n# Sums\n" if self.card_file == "README.md" else text}

    def card_data(self) -> object:
        return {"configs": self.configs} if "README.md" in self.cards() else None

    def subsets(self) -> list[str | None]:
        """`None` is the default subset."""
        names = [config["config_name"] for config in self.configs]
        has_default = "default" in names or any(config.get("default") for config in self.configs)
        return [None] if len(names) < 2 else names + [None] * has_default


def config(name: str = "default", **options: object) -> Config:
    return {"config_name": name, **options}


def splits(**paths: object) -> list[dict[str, object]]:
    return [{"split": split, "path": path} for split, path in paths.items()]


LAYOUTS = {
    "one_file": Layout("sums.jsonl"),
    "no_split_names": Layout("b.csv, a.csv, more/c.csv, contest.csv, Train.csv"),
    "training_and_testing": Layout("training.jsonl, testing.jsonl"),
    "train1_and_test1": Layout("train1.jsonl, test1.jsonl"),
    "train2": Layout("train.jsonl, train2.jsonl, train10.jsonl, test.jsonl"),
    "unseen_in_train": Layout("train/a.jsonl, test/unseen_in_train.jsonl, train.jsonl"),
    "only_test": Layout("test.jsonl, sums.jsonl"),
    "synonyms": Layout("train.csv, dev.csv, val.csv, valid.csv, validation.csv, eval.csv, evaluation.csv, test.csv"),
    "order_by_word": Layout("training_a.jsonl, a_train.jsonl, train_z.jsonl, my train 2.jsonl"),
    "two_words": Layout("train_test.jsonl, test_eval.jsonl"),
    "words_in_folders": Layout("x/train_a/1.csv, b-train/1.csv, train/y/1.csv, 2024val1/1.csv, pretrain/1.csv"),
    "hidden": Layout(
        "train.jsonl, .ipynb_checkpoints/train-1.jsonl, .train.jsonl, __MACOSX/train.jsonl, .test/a.jsonl"
    ),
    "descriptions": Layout("sums.json, a/dataset_infos.json, config.json, a/dataset_info.json, my_config.json"),
    "shards": Layout(
        "data/train-00001-of-00002.parquet, data/train-00000-of-00002.parquet, data/test-00000-of-00001-ab12.parquet, "
        "data/train_sft-00000-of-00001.parquet, raw/train.parquet"
    ),
    "shards_of_other_splits": Layout("data/train_prefs-00000-of-00001.parquet, data/dev-00000-of-00001.parquet"),
    "json_and_jsonl": Layout("train_a.json, train_b.jsonl, train_c.jsonl.gz, train_d.ndjson"),
    "commonest_format": Layout("a.csv, b.csv, a.parquet"),
    "equally_common_formats": Layout("train.csv, train.jsonl, train.parquet, train.arrow"),
    "metadata": Layout("sums.csv, metadata.jsonl, x/metadata.jsonl, notes.txt"),
    "tsv": Layout("train.tsv, test.tsv"),
    "saved_to_disk": Layout(
        "dataset_dict.json, train/data-00000-of-00001.arrow, train/state.json, train/dataset_info.json, "
        "test/data-00000-of-00001.arrow, test/state.json"
    ),
    "card_star": Layout("a.jsonl, b.jsonl, held_out/c.jsonl", [config(data_files="*.jsonl")]),
    "card_two_stars": Layout(
        "data/a.csv, data/x/b.csv, data/.old/c.csv, data/notes.rst, d.csv", [config(data_files="data/**")]
    ),
    "card_dot_slash": Layout(
        "data/a.jsonl, data/b.jsonl", [config(data_files=splits(train="./data/a.jsonl", test="./data/b.jsonl"))]
    ),
    "card_two_extensions": Layout(
        "a.json, b.jsonl, c.jsonl.gz", [config(data_files=splits(train=["b.jsonl", "a.json", "c.*"]))]
    ),
    "card_order": Layout(
        "a.csv, b1.csv, b2.csv, c.csv", [config(data_files=["c.csv", "b?.csv", "[ac].csv", "x*.csv"])]
    ),
    "card_over_names": Layout(
        "train.csv, test.csv, extra.csv", [config(data_files=splits(train="extra.csv", hard="train.csv"))]
    ),
    "card_hidden": Layout(".data/a.csv, .data/.b.csv, c.csv", [config(data_files=".data/*")]),
    "card_data_dir": Layout(
        "en/train.csv, en/test.csv, en2/train.csv, test_fr/a.csv",
        [config("en", data_dir="en"), config("en2", data_dir="en2/"), config("fr", data_dir="test_fr")],
    ),
    "card_data_dir_and_files": Layout(
        "x/a.csv, x/y/a.csv, a.csv", [config(data_dir="x", data_files=splits(validation="*.csv"))]
    ),
    "card_data_dir_with_shards": Layout(
        "x/data/easy-00000-of-00001.parquet, data/train-00000-of-00001.parquet", [config(data_dir="x")]
    ),
    "card_marks_default": Layout(
        "en.csv, no.csv", [config("en", data_files="en.csv"), config("no", data_files="no.csv", default=True)]
    ),
    "card_names_default": Layout("a.csv, b.csv", [config("other", data_files="a.csv"), config(data_files="b.csv")]),
    "standalone_card": Layout("train.csv, b.csv", [config(data_files="b.csv")], card_file=".huggingface.yaml"),
}

WORDS = ["train", "training", "test", "testing", "eval", "dev", "val", "validation", "sums", "pretrain", "data", "x"]


def random_layout(seed: int) -> Layout:
    rng = random.Random(seed)

    def name() -> str:
        prefix = rng.choice(["", "", "", "", ".", "__", "1"])
        return prefix + rng.choice("-_. 1").join(rng.choices(WORDS, k=rng.randint(1, 2))) + rng.choice(["", "", "2"])

    extensions = rng.choice([["jsonl", "json", "jsonl.gz"], ["csv"], ["parquet"], ["arrow"]])
    depth = rng.choice([0, 0, 1, 2])
    paths = {
        "/".join(name() for _ in range(rng.randint(0, depth) + 1)) + "." + rng.choice(extensions) for _ in range(6)
    }
    return Layout(", ".join(sorted(paths)))


def content_of(path: str) -> bytes:
    row = {"prompt": path}
    table = pyarrow.Table.from_pylist([row])
    buffer = io.BytesIO()
    if path.endswith(".parquet"):
        pyarrow.parquet.write_table(table, buffer)
    elif path.endswith(".arrow"):
        with pyarrow.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table)
    elif path.endswith((".csv", ".tsv")):
        buffer.write(f"prompt\n{path}\n".encode())
    else:
        buffer.write(json.dumps(row).encode() + b"\n")
    return gzip.compress(buffer.getvalue()) if path.endswith(".gz") else buffer.getvalue()


def repository_of(layout: Layout) -> Repository:
    cards = {path: text.encode() for path, text in layout.cards().items()}
    return Repository({path: content_of(path) for path in layout.files()} | cards, layout.card_data())


def load(name: str, subset: str | None) -> dict[str, list[str]]:
    datasets.disable_progress_bars()
    # These would send requests to other hosts than the local server.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    return {str(split): list(rows["prompt"]) for split, rows in datasets.load_dataset(f"acme/{name}", subset).items()}


def write_hub_layouts(path: Path, num_random: int = 10) -> None:
    layouts = LAYOUTS | {f"random_{seed}": random_layout(seed) for seed in range(num_random)}
    repositories = {f"acme/{name}": repository_of(layout) for name, layout in layouts.items()}
    lines = []
    # The libraries read these variables when they are imported, so the loading is done in a new process.
    with (
        serve(repositories) as endpoint,
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(
            os.environ, HF_ENDPOINT=endpoint, HF_HOME=home, HF_HUB_CACHE=home, HF_HUB_DISABLE_TELEMETRY="1"
        ),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        for name, layout in layouts.items():
            loads = [
                {"subset": subset, "splits": pool.submit(load, name, subset).result()} for subset in layout.subsets()
            ]
            expected = {
                "files": layout.files(),
                "cards": layout.cards(),
                "card_data": layout.card_data(),
                "loads": loads,
            }
            lines.append(f"  {json.dumps(name)}: {json.dumps(expected)}")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
