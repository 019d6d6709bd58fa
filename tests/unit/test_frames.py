"""Reading a few rows of a long batch."""

import numpy as np
import pyarrow as pa
import pytest

from coldrank.live.event_log import from_bytes
from coldrank.live.frames import ROWS, read_frames, to_frames

COUNT = 3 * ROWS + 7
TABLE = pa.table(
    {
        "id": [f"e{at}" for at in range(COUNT)],
        "values": [{"price": str(at), "tab": None} if at % 5 else None for at in range(COUNT)],
        "keys": pa.FixedSizeListArray.from_arrays(np.arange(2 * COUNT), 2),
    },
    metadata={"price": "number"},
)


@pytest.mark.parametrize("rows", [[0], [ROWS - 1, ROWS], [5, 2 * ROWS + 3, COUNT - 1], [3 * ROWS], range(COUNT)])
def test_some_rows_are_those_of_the_table(rows):
    assert read_frames(to_frames(TABLE), np.array(rows)).equals(TABLE.take(list(rows)), check_metadata=True)


def test_the_frames_are_also_one_plain_stream():
    """So the state's format is unchanged, and a replica that has yet to be upgraded reads them."""
    payload = to_frames(TABLE)
    assert from_bytes(payload).equals(TABLE, check_metadata=True)
    assert read_frames(payload).equals(TABLE, check_metadata=True)
