"""Writes rows that are in memory to a file, which the program then reads as it does any other."""

import base64
import dataclasses
import datetime
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path

from tidepool._errors import InputError
from tidepool_worker.protocol import UserValue

CHUNK_BYTES = 1 << 20


def store_rows(rows: UserValue, name: str, setting: str) -> Path:
    """The file of `rows`, which the config has at `setting`. Metrics call their source `name`.

    Its folder is named after its contents, so the same rows have the same path when a run is resumed or evaluated.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tidepool" / "rows"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = _write(rows, Path(scratch) / name, setting)
        folder = cache / _checksum(draft)
        folder.mkdir(exist_ok=True)
        # A run may be reading the file that is there, and that has the same bytes.
        if not (folder / draft.name).exists():
            draft.replace(folder / draft.name)
    return folder / draft.name


def _write(rows: UserValue, stem: Path, setting: str) -> Path:
    if _is_from(rows, "datasets") and isinstance(rows, Mapping):
        raise InputError(f"{setting} has the splits {', '.join(rows)}; give one of them")
    if _is_from(rows, "datasets") and not hasattr(rows, "__len__"):
        raise InputError(f"{setting} is streamed, and may never end; give `list(dataset.take(n))`")
    # A transform is applied only when rows are read one by one.
    if _is_from(rows, "datasets") and rows.format["type"] != "custom":
        path = stem.with_suffix(".parquet")
        _write_parquet(rows, path)
        return path
    path = stem.with_suffix(".jsonl")
    with path.open("w", encoding="utf-8") as file:
        for index, row in enumerate(_records(rows, setting)):
            if not isinstance(row, Mapping):
                raise InputError(f"{setting}: row {index} is {type(row).__name__}; each must be a dict of columns")
            try:
                file.write(json.dumps(dict(row), ensure_ascii=False, default=_as_json) + "\n")
            except (TypeError, ValueError) as error:
                raise InputError(f"{setting}: row {index} cannot be stored: {error}") from None
    return path


def _write_parquet(dataset: UserValue, path: Path) -> None:
    """`Dataset.to_parquet` would show a progress bar of its own."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(path, dataset.features.arrow_schema) as writer:
        for batch in dataset.with_format("arrow").iter(batch_size=10_000):
            writer.write_table(batch)


def _records(rows: UserValue, setting: str) -> Iterable[UserValue]:
    records = rows
    if _is_from(rows, "pandas"):
        # pandas marks a missing text with NaN, which would be read as a number.
        records = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif _is_from(rows, "polars"):
        records = rows.iter_rows(named=True)
    elif _is_from(rows, "pyarrow"):
        records = rows.to_pylist()
    if not isinstance(records, Iterable) or isinstance(records, Mapping):
        raise InputError(f"{setting} is {type(rows).__name__}; give a path, a Dataset, a data frame or a list of dicts")
    return records


def _is_from(value: object, package: str) -> bool:
    """Whether its class is the package's, which need not be installed."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def _as_json(value: UserValue) -> object:
    if isinstance(value, bytes):
        return {"tidepool:bytes": base64.b64encode(value).decode()}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal | os.PathLike):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}, and only text, numbers, bytes, lists and dicts can be stored")


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()[:16]
