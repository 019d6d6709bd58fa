"""A file of exported feedback: a Parquet log that also says where in the event log each of its rows came from.

That is what lets training count an event once however the files overlap, and lets the new model take over from the
live state at the very position where they end.
"""

from contextlib import suppress
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from coldrank.errors import DataError
from coldrank.spec import Strict

VERSION = 1
EVENT_ID = "event_id"
SOURCE = "coldrank"  # the name of the column of `SOURCE_TYPE`, and of the `ExportNote` in the file's footer
# A row without `arrived` repeats an impression from before the file. One with it and without `position` was still
# waiting for its click, so nothing has counted it yet.
SOURCE_TYPE = pa.struct(
    {
        "key": pa.int64(),  # of the event, from its id and its time, since an id may be used again once it has expired
        "position": pa.int64(),  # at which the impression was counted
        "arrived": pa.float64(),  # when the impression arrived, in seconds since 1970
        "click_position": pa.int64(),  # of a click that came after the impression was counted
        "click_arrived": pa.float64(),
        "late_position": pa.int64(),  # of the last label, of any kind, that came after the impression was counted
    }
)


def rise_of(label: str) -> str:
    """The field, beside those of `SOURCE_TYPE`, with how much late values in the file have added to a further label."""
    return f"rise:{label}"


class ExportNote(Strict):
    version: int = VERSION
    store: str  # the id of the live state
    after: int  # the file goes on from an earlier one that ended at this position, or else it is 0
    start: int  # the state had no event up to here any more, if this is further
    until: int  # the position of the last event
    arrived: float | None  # of that event, which tells it from another one at its position after a restore
    written: float  # in seconds since 1970
    deleted_users: dict[int, int]  # by the key of each user who was ever deleted: the position of that
    time: str | None = None  # the column of times, which a spec may call otherwise
    ranked_by: str | None = None  # the column, if any event has it, that names the version which ranked it
    unnamed_label: str | None = None  # the column of a label whose own name the state did not know

    @classmethod
    def of(cls, file: Path) -> Self | None:
        """None for any other file."""
        text = None
        with suppress(pa.ArrowException, OSError):
            text = (pq.read_metadata(file).metadata or {}).get(SOURCE.encode())
        if text is None:
            return None
        with suppress(ValidationError):
            if (note := cls.model_validate_json(text)).version == VERSION:
                return note
        raise DataError(f"{file}: was exported by a later release of coldrank, or is damaged")
