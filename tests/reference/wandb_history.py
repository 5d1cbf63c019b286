"""Writes the history that `wandb sync` would upload from a run folder, as JSON Lines: RUN_FOLDER FILE."""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

# After a header of its own, the file is a LevelDB log: blocks of pieces, each with a checksum, a length and a type.
HEADER_BYTES = 7
BLOCK_BYTES = 32768
PIECE = struct.Struct("<IHB")
ENDS_RECORD = (1, 4)


def records(log: bytes) -> Iterator[bytes]:
    offset = HEADER_BYTES
    record = b""
    while offset + PIECE.size <= len(log):
        if (left_in_block := BLOCK_BYTES - offset % BLOCK_BYTES) < PIECE.size:
            offset += left_in_block
            continue
        _, length, kind = PIECE.unpack_from(log, offset)
        offset += PIECE.size + length
        record += log[offset - length : offset]
        if kind in ENDS_RECORD:
            yield record
            record = b""


def main(run_folder: str, output: str) -> None:
    with Path(output).open("w") as file:
        for log in sorted(Path(run_folder).glob("wandb/offline-run-*/*.wandb")):
            for record in map(Record.FromString, records(log.read_bytes())):
                row = {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }
                if row:
                    print(json.dumps(row | {"step": row["_step"]}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
