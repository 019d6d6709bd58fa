"""The bodies of writes: their shape, and their values checked against the spec."""

import re
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from pydantic import Field

from coldrank.errors import RequestError, shown, suggest
from coldrank.events.times import microseconds
from coldrank.features.bags import BagEncoder
from coldrank.features.crosses import Entity
from coldrank.features.values import CLICK, NO_CLICK, Columns
from coldrank.live.events import Events
from coldrank.live.rows import id_column_of
from coldrank.request import Body, Reader
from coldrank.spec import Spec

MAX_ROWS = 10_000  # of one write
MAX_ROW_BYTES = 1 << 16
MAX_EVENT_ID = 256


class Items(Body):
    items: list[dict[str, Any]] = Field(description="Each has its id, and the columns to change; null means missing")


class Users(Body):
    users: list[dict[str, Any]] = Field(description="Each has its id, and the columns to change; null means missing")


class Feedback(Body):
    events: list[dict[str, Any]] = Field(description="Each is a row of the log, with an `event_id`")


def _check_count(rows: list[Any], field: str) -> None:
    if len(rows) > MAX_ROWS:
        raise RequestError(field, f"{len(rows):,} rows are past the limit of {MAX_ROWS:,} in one write")


def row_keys(spec: Spec, entity: Entity, rows: list[dict[str, Any]]) -> list[int]:
    """The keys of the rows' ids. Every column that the spec knows is checked, whether or not the model reads it."""
    field, id_column = f"{entity}s", id_column_of(spec, entity)
    if not id_column:
        raise RequestError(field, f"the spec has no {entity} id, so there is no table to write to")
    _check_count(rows, field)
    keys: list[int] = Reader(spec, spec.inputs(entity), {}).rows(entity, rows, field).keys.tolist()
    return keys


def read_events(
    spec: Spec, digits: dict[str, int], rows: list[dict[str, Any]], bags: Iterable[BagEncoder] = ()
) -> Events:
    _check_count(rows, "events")
    data, inputs = spec.data, spec.inputs("user", "context", "item")
    accepted = {*inputs, *data.ignore, "event_id", data.label, data.time, spec.train.teacher_column}
    reader, columns = Reader(spec, inputs, digits, bags), Columns()
    for name in dict.fromkeys(chain.from_iterable(rows)):
        if name not in accepted:
            at = next(at for at, row in enumerate(rows) if name in row)
            raise RequestError(f"events[{at}].{name[:200]}", f"the spec has no such column{suggest(name, inputs)}")
        if name in inputs:
            columns[name] = reader.column(name, [row.get(name) for row in rows], inputs[name], "events[{at}].{name}")
    now = time.time_ns() // 1000

    def each(name: str | None, read: Any) -> list[Any]:
        values = []
        for at, row in enumerate(rows):
            try:
                values.append(read(row.get(name) if name else None))
            except (ValueError, OverflowError) as error:
                raise RequestError(f"events[{at}].{name}", str(error)) from error
        return values

    ids, clicks = each("event_id", _event_id), each(data.label, _label)
    times = each(data.time, lambda value: now if value is None else microseconds(value, data.csv))
    return Events.of(ids, np.array(times, np.int64), np.array(clicks, bool), columns)


def _event_id(value: Any) -> str:
    if type(value) not in (str, int) or not 0 < len(str(value)) <= MAX_EVENT_ID:
        raise ValueError(f"expected text of 1 to {MAX_EVENT_ID} characters or an integer, got {shown(value)}")
    return str(value)


def _label(value: Any) -> bool:
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    if not re.fullmatch(CLICK, text) and not re.fullmatch(NO_CLICK, text):
        raise ValueError(f"expected 0 or 1, got {shown(value)}")
    return bool(re.fullmatch(CLICK, text))
