"""The bodies of writes: their shape, and their values checked against the spec."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field
from xxhash import xxh3_64_intdigest

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import RequestError, shown, suggest
from coldrank.events.batch import Events
from coldrank.events.labels import is_empty, parse_labels, parse_outcome
from coldrank.events.requests import request_keys
from coldrank.events.times import parse_times
from coldrank.features.crosses import Entity
from coldrank.features.respell import Respeller
from coldrank.features.store import id_column_of
from coldrank.features.values import Array, BadValue, Columns, to_keys
from coldrank.live.outcomes import LATE_PREFIX
from coldrank.request import Body, Reader, read_column
from coldrank.spec import Spec

MAX_ROWS = 10_000  # of one write
MAX_ROW_BYTES = 1 << 16
_NUMBER_BYTES = 25  # of the longest double, with its comma
MAX_EVENT_ID = 256
MODEL = "model"  # the key under which an event may name the version that ranked it
_DAY = 86_400 * 10**6  # microseconds
_DAYS_AHEAD, _YEARS_BACK = 30, 5  # how far an event's time may lie from now, and from the end of the training log


class Items(Body):
    items: list[dict[str, Any]] = Field(
        fail_fast=True, description="Each has its id, and the columns to change; null means missing"
    )


class Users(Body):
    users: list[dict[str, Any]] = Field(
        fail_fast=True, description="Each has its id, and the columns to change; null means missing"
    )


class Feedback(Body):
    events: list[dict[str, Any]] = Field(fail_fast=True, description="Each is a row of the log, with an `event_id`")


def _check_count(rows: list[Any], field: str) -> None:
    if len(rows) > MAX_ROWS:
        raise RequestError(field, f"{len(rows):,} rows are past the limit of {MAX_ROWS:,} in one write")


def row_limit(spec: Spec, entity: Entity) -> int:
    """The bytes of JSON that a written row may have. Its vectors come on top of the usual limit."""
    return MAX_ROW_BYTES + _NUMBER_BYTES * sum(column.length or 0 for column in spec.vectors(entity).values())


def row_keys(spec: Spec, entity: Entity, rows: list[dict[str, Any]]) -> list[int]:
    """The keys of the rows' ids. Every column that the spec knows is checked, whether or not the model reads it."""
    field, id_column = f"{entity}s", id_column_of(spec, entity)
    if not id_column:
        raise RequestError(field, f"the spec has no {entity} id, so there is no table to write to")
    _check_count(rows, field)
    keys: list[int] = Reader(spec, spec.inputs(entity), {}).rows(entity, rows, field).keys.tolist()
    return keys


def read_events(
    spec: Spec,
    digits: dict[str, int],
    rows: list[dict[str, Any]],
    respell: Respeller | None = None,
    foreign: Collection[str] = (),
) -> Events:
    """Their raw values are kept as text, spelt as they would be in the training log.

    The `foreign` columns are those of other versions that are being served, and are kept for them unread.
    """
    _check_count(rows, "events")
    data, inputs = spec.data, spec.inputs()
    accepted = {*spec.accepted_columns(), "event_id", MODEL, *foreign}
    respell, columns, values = respell or Respeller(data), Columns(), {}
    for name in dict.fromkeys(chain.from_iterable(rows)):
        if name not in accepted:
            at = next(at for at, row in enumerate(rows) if name in row)
            raise RequestError(f"events[{at}].{name[:200]}", f"the spec has no such column{suggest(name, inputs)}")
        with _naming(name):
            raw = [row.get(name) for row in rows]
            if name in inputs:
                raw = respell(name, raw)
                columns[name] = read_column(raw, inputs[name], digits.get(name, 0))
            values[name] = _as_text(raw, digits.get(name, 0))
    with _naming("event_id"):
        ids = [_event_id(row.get("event_id"), at) for at, row in enumerate(rows)]
    labels, outcomes = _labels(spec, values, len(rows))
    requests = None
    if data.request_id:
        with _naming(data.request_id):
            named = to_keys(respell(data.request_id, [row.get(data.request_id) for row in rows]))
        users = columns[data.user_id][:, 0] if data.user_id in columns else None
        requests = request_keys(
            named, users, np.array([xxh3_64_intdigest(name.encode()) >> 1 for name in ids], np.int64)
        )
    times = np.full(len(rows), time.time_ns() // 1000)
    if data.time in values:
        csv, as_trained = data.csv, data.formats.get("train")
        if csv.day_first is None and as_trained:
            csv = csv.model_copy(update={"day_first": as_trained.day_first})
        timed = np.flatnonzero(values[data.time].is_valid())
        with _naming(data.time, timed):
            times[timed] = parse_times(values[data.time].drop_null(), csv)
    raw_values = pa.table({name: text for name, text in values.items() if name != "event_id"})
    return Events.of(columns | outcomes, labels, raw_values, id=ids, time=times, request=requests)


def _labels(spec: Spec, values: dict[str, pa.Array], count: int) -> tuple[Array, Columns]:
    """The main label, and the other outcomes that are given, with NaN where they are not.

    An event that brings a further label, as a late purchase does, needs no main one. Beside the ranker's score a 0
    does not count as one, since that is how a log has a candidate that was not shown, which is no impression.
    """
    data, outcomes, needed = spec.data, Columns(), np.ones(count, bool)
    scores = values.get(spec.train.teacher_column or "")
    is_scored = np.zeros(count, bool) if scores is None else ~is_empty(scores)
    for name in values.keys() & data.outcomes:
        with _naming(name):
            outcomes[name] = parse_outcome(data, name, values[name])
        if name != data.position:
            outcomes[name][empty := is_empty(values[name])] = np.nan
            needed &= empty | (is_scored & (outcomes[name][:, 0] == 0))
    if not data.label:
        return needed, outcomes
    with _naming(data.label):
        given = values.get(data.label, pa.nulls(count, pa.string()))
        return parse_labels(given if needed.all() else pc.if_else(~needed & is_empty(given), "0", given)), outcomes


def check_times(events: Events, snapshot: FeatureSnapshot) -> None:
    """A time that is far from both now and the training log has the wrong unit, or comes from an unset clock."""
    now, trained_to = time.time_ns() // 1000, snapshot.origin.last_time
    if trained_to is None:
        return
    earliest, latest = min(now, trained_to) - _YEARS_BACK * 365 * _DAY, max(now, trained_to) + _DAYS_AHEAD * _DAY
    for at in np.flatnonzero((events["time"] < earliest) | (events["time"] > latest))[:1]:
        moment = np.datetime64(int(events["time"][at]), "us").astype("datetime64[s]")
        problem = (
            f"over {_DAYS_AHEAD} days from now"
            if events["time"][at] > latest
            else f"over {_YEARS_BACK} years before the end of the training log"
        )
        raise RequestError(
            f"events[{at}].{snapshot.spec.data.time}", f"reads as {moment}Z, {problem}; check its unit and the clock"
        )


@contextmanager
def _naming(name: str | None, rows: Array | None = None) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        at = error.position if rows is None else rows[error.position]
        raise RequestError(f"events[{at}].{name}", str(error)) from error


def _as_text(raw: list[Any], digits: int) -> pa.Array:
    """With `digits`, an integer is a code that gets its leading zeros back."""
    types = set(map(type, raw))
    if types == {str}:
        return pa.array(raw, pa.string())
    if types == {int} and not digits:
        return pa.array(list(map(str, raw)), pa.string())
    texts = []
    for at, value in enumerate(raw):
        try:
            is_text = value is None or type(value) is str
            texts.append(value if is_text else str(value).zfill(digits) if type(value) is int else orjson.dumps(value))
        except orjson.JSONEncodeError as error:
            raise BadValue("is nested too deeply", at) from error
    return pa.array(texts, pa.string())


def _event_id(value: Any, at: int) -> str:
    if type(value) not in (str, int) or not 0 < len(str(value)) <= MAX_EVENT_ID:
        raise BadValue(f"expected text of 1 to {MAX_EVENT_ID} characters or an integer, got {shown(value)}", at)
    if type(value) is str and value[0] == LATE_PREFIX:
        raise BadValue("may not start with the control character U+001F", at)
    return str(value)
