"""Writes rows that are in memory to a file, which the program then reads as it does any other."""

import base64
import dataclasses
import datetime
import hashlib
import io
import json
import math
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
    path = stem.with_suffix(".parquet")
    # A transform is applied only when rows are read one by one.
    if _is_from(rows, "datasets") and hasattr(rows, "format") and rows.format["type"] != "custom":
        # `Dataset.to_parquet` would show a progress bar of its own.
        _write_tables(rows.with_format("arrow").iter(batch_size=10_000), rows.features.arrow_schema, path)
    elif _is_from(rows, "pyarrow") and hasattr(rows, "schema"):
        _write_tables([rows], rows.schema, path)
    elif _is_from(rows, "polars") and hasattr(rows, "write_parquet"):
        rows.write_parquet(path)
    else:
        path = stem.with_suffix(".jsonl")
        _write_lines(_records(rows, setting), path, setting)
    return path


def _write_tables(tables: Iterable[UserValue], schema: UserValue, path: Path) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for table in tables:
            writer.write(table)


def _write_lines(records: Iterable[UserValue], path: Path, setting: str) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(records, start=1):
            if not isinstance(row, Mapping):
                raise InputError(
                    f'{setting}: row {number} is {type(row).__name__}; each must be a dict of columns, such as "prompt"'
                )
            try:
                file.write(json.dumps(_as_json(row), ensure_ascii=False) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{setting}: row {number} cannot be stored: {error}") from None


def _records(rows: UserValue, setting: str) -> Iterable[UserValue]:
    records = rows
    if _is_from(rows, "pandas") and hasattr(rows, "columns"):
        # pandas has several marks for a missing value.
        records = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if not isinstance(records, Iterable) or isinstance(records, Mapping):
        raise InputError(f"{setting} is {type(rows).__name__}; give a path, a Dataset, a data frame or a list of dicts")
    return records


def _is_from(value: object, package: str) -> bool:
    """Whether its class is the package's, which need not be installed."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def _as_json(value: UserValue) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        # Rows that have come from a data frame have NaN for a missing value.
        return None if math.isnan(value) else {"tidepool:float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return {"tidepool:bytes": base64.b64encode(value).decode()}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal | os.PathLike):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _as_json(dataclasses.asdict(value))
    if _is_from(value, "PIL") and hasattr(value, "save"):
        return _as_json(_png_of(value))
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    raise TypeError(
        f"it has a {type(value).__name__}, and only text, numbers, bytes, images, lists and dicts can be stored"
    )


def _png_of(image: UserValue) -> bytes:
    """The file of a Pillow image, turned upright as its EXIF data says."""
    from PIL import ImageOps

    upright = ImageOps.exif_transpose(image)
    file = io.BytesIO()
    upright.convert("RGBA" if upright.has_transparency_data else "RGB").save(file, "PNG")
    return file.getvalue()


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()[:16]
