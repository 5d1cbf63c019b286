"""Writes the same 2M rows as JSON Lines and as Parquet, of about 1 GB each. Usage: large_data_files.py FOLDER."""

import json
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

NUM_ROWS = 2_000_000
# pyarrow's own default is 1M rows, and large row groups are the harder case for a reader.
ROWS_PER_GROUP = 1_000_000
FILLER_BYTES = 225


def main() -> None:
    folder = Path(sys.argv[1])
    generator = random.Random(0)
    schema = pa.schema([("prompt", pa.string()), ("answer", pa.string())])
    with (
        (folder / "rows.jsonl").open("w", encoding="utf-8") as lines,
        pq.ParquetWriter(folder / "rows.parquet", schema) as parquet,
    ):
        for start in range(0, NUM_ROWS, ROWS_PER_GROUP):
            # Random digits keep Parquet's compression from making the file small.
            rows = [
                {"prompt": f"{generator.randbytes(FILLER_BYTES).hex()} Add {number} and 1.", "answer": str(number + 1)}
                for number in range(start, start + ROWS_PER_GROUP)
            ]
            lines.writelines(json.dumps(row) + "\n" for row in rows)
            parquet.write_table(pa.Table.from_pylist(rows, schema))


if __name__ == "__main__":
    main()
