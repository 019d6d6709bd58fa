"""A long table as a compressed Arrow stream of which a few rows can be read without the rest.

A late click needs one row of its impression's batch, and a busy feed's batches have thousands. So the schema and each
few hundred rows are a zstd frame of their own. They are listed in a skippable frame, which other readers pass over.
"""

import struct

import numpy as np
import pyarrow as pa

from coldrank.features.values import Array

ROWS = 256  # of a frame
_SKIPPABLE = b"\x50\x2a\x4d\x18"  # zstd's magic number for such a frame
_HEADER = struct.Struct("<4sI")  # that, and the length of its content
_ENTRY = np.dtype([("rows", "<u4"), ("packed", "<u4"), ("size", "<u4")])


def to_frames(table: pa.Table) -> bytes:
    codec, batches = pa.Codec("zstd"), table.combine_chunks().to_batches(ROWS)
    messages = [table.schema.serialize(), *(batch.serialize() for batch in batches)]
    frames = [codec.compress(message, asbytes=True) for message in messages]
    index = np.array(list(zip([0, *map(len, batches)], map(len, frames), map(len, messages), strict=True)), _ENTRY)
    return b"".join([_HEADER.pack(_SKIPPABLE, index.nbytes), index.tobytes(), *frames])


def has_frames(payload: bytes) -> bool:
    return payload.startswith(_SKIPPABLE)


def read_frames(payload: bytes, rows: Array | None = None) -> pa.Table:
    """All the rows, or these."""
    codec, (_, length) = pa.Codec("zstd"), _HEADER.unpack_from(payload)
    index = np.frombuffer(payload, _ENTRY, length // _ENTRY.itemsize, _HEADER.size)
    ends = (_HEADER.size + length + index["packed"].cumsum()).tolist()

    def message(frame: int) -> pa.Buffer:
        _, packed, size = index[frame].tolist()
        return codec.decompress(memoryview(payload)[ends[frame] - packed : ends[frame]], size)

    def table(frames: Array) -> pa.Table:
        schema = pa.ipc.read_schema(message(0))
        batches = [pa.ipc.read_record_batch(message(frame), schema) for frame in frames.tolist()]
        return pa.Table.from_batches(batches, schema).combine_chunks()

    if rows is None:
        return table(np.arange(1, len(index)))
    counts = index["rows"].astype(np.int64)
    needed, places = np.unique(np.searchsorted(counts.cumsum(), rows, side="right"), return_inverse=True)
    skipped = counts.cumsum()[needed] - counts[needed].cumsum()  # before each needed frame, the rows that are not read
    return table(needed).take(rows - skipped[places])
