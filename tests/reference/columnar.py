"""Small tables in each columnar format, as `datasets` and pyarrow write them."""

import datetime
import decimal
import math
import shutil
import tempfile
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet


def _calls() -> datasets.Dataset:
    """Tool calls with other arguments in each row: once as structs, which get padded, and once as JSON."""
    arguments = [{"city": "Oslo"}, {"time": "6:00", "limit": None}]
    rows = [
        {
            "prompt": [{"role": "user", "content": "Café?"}],
            "calls": [{"arguments": one}],
            "stated": [{"arguments": one}],
            "answer": answer,
        }
        for one, answer in zip(arguments, [[49, "a/b"], None], strict=True)
    ]
    features = {
        "prompt": datasets.List(datasets.Json()),
        "calls": datasets.List({"arguments": dict.fromkeys(["city", "time"], datasets.Value("string"))}),
        "stated": datasets.List({"arguments": datasets.Json()}),
        "answer": datasets.Json(),
    }
    features["calls"].feature["arguments"]["limit"] = datasets.Value("null")
    return datasets.Dataset.from_list(rows, features=datasets.Features(features))


def _types() -> pyarrow.Table:
    """One row with a column of each type."""
    instant = datetime.datetime(2024, 2, 29, 1, 2, 3)
    columns = {
        "truth": (True, pyarrow.bool_()),
        "large": (2**64 - 1, pyarrow.uint64()),
        "half": (0.5, pyarrow.float16()),
        "single": (0.1, pyarrow.float32()),
        "decimal": (decimal.Decimal("-0.50"), pyarrow.decimal128(5, 2)),
        "date": (instant.date(), pyarrow.date64()),
        "time": (instant.time(), pyarrow.time64("us")),
        "seconds": (instant, pyarrow.timestamp("s", "Europe/Oslo")),
        "nanoseconds": (instant, pyarrow.timestamp("ns")),
        "duration": (datetime.timedelta(seconds=2), pyarrow.duration("ms")),
        "category": ("a", pyarrow.dictionary(pyarrow.int8(), pyarrow.string())),
        "views": (["a", None], pyarrow.large_list(pyarrow.string_view())),
        "pair": ([1, 2], pyarrow.list_(pyarrow.int8(), 2)),
        "map": ([(1, "a"), (2, None)], pyarrow.map_(pyarrow.int32(), pyarrow.large_string())),
        "id": (b"\x00\xff", pyarrow.binary(2)),
        "nothing": (None, pyarrow.null()),
    }
    return pyarrow.table({name: pyarrow.array([value], kind) for name, (value, kind) in columns.items()})


def _beyond_json() -> pyarrow.Table:
    """Bytes and numbers that JSON has no form for. The last row's prompt is not text."""
    return pyarrow.table(
        {
            "prompt": ["Café?".encode(), b"b", b"\xff"],
            "answer": [-math.inf, math.nan, 1.0],
            "extra_info": [{"image": b"\x89PNG", "bounds": [0.5, math.inf]}] * 3,
            "stated": pyarrow.array(['{"NaN": [Infinity, "a \\" NaN"]}'] * 3, pyarrow.json_()),
        }
    )


def _write_ipc_file(table: pyarrow.Table, path: Path, compression: str | None) -> None:
    options = pyarrow.ipc.IpcWriteOptions(compression=compression)
    with pyarrow.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=1)


def write_columnar_fixtures(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    calls = _calls()
    calls.to_parquet(folder / "calls.parquet")
    with tempfile.TemporaryDirectory() as saved:
        calls.save_to_disk(saved)
        shutil.copy(Path(saved, "data-00000-of-00001.arrow"), folder / "calls.arrow")
    # With no metadata, which is where `datasets` notes its features.
    table = calls.data.table.replace_schema_metadata()
    pyarrow.parquet.write_table(table, folder / "calls_no_arrow_schema.parquet", store_schema=False)
    for compression in ["lz4", "zstd"]:
        _write_ipc_file(table, folder / f"calls_{compression}.feather", compression)

    pyarrow.parquet.write_table(_types(), folder / "types.parquet")
    _write_ipc_file(_types(), folder / "types.feather", None)
    pyarrow.parquet.write_table(_beyond_json(), folder / "beyond_json.parquet")
