"""Reading what `events export` wrote. Its values are parsed as the server parsed them, whatever the spec's formats."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.events.exported import EVENT_ID, SOURCE, ExportNote
from coldrank.events.labels import parse_amounts, parse_outcome
from coldrank.events.requests import request_keys
from coldrank.events.times import parse_times
from coldrank.features.values import Array, BadValue, to_column
from coldrank.spec import Spec
from coldrank_training.data.kinds import CATEGORY
from coldrank_training.data.sheet import BATCH_ROWS

_VECTOR_ROWS = 10_000  # of a batch that has vectors


@contextmanager
def _opened(file: Path, needed: Sequence[str | None]) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file) as parquet:
            for name in filter(None, needed):
                if name not in parquet.schema_arrow.names:
                    raise DataError(f"{file}: no column {name!r}. It has the names that the served model's spec had")
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file}: cannot be read: {error}") from error


def _time_column(file: Path, spec: Spec) -> str | None:
    note = ExportNote.of(file)
    return spec.data.time and ((note and note.time) or spec.data.time)


def _label_columns(file: Path, spec: Spec) -> tuple[str, ...]:
    note, labels = ExportNote.of(file), spec.data.labels
    return (note.unnamed_label, *labels[1:]) if labels and note and note.unnamed_label else labels


def sources_of(file: Path, spec: Spec) -> dict[str, Array]:
    """The fields of each row's `SOURCE_TYPE`, with 0 for a null, its `time`, and its `labels` as [n, K]."""
    time, names = _time_column(file, spec), _label_columns(file, spec)
    with _opened(file, (SOURCE, time, *names)) as parquet:
        table = parquet.read([SOURCE, *filter(None, [time]), *names])
    fields = zip(table[SOURCE].type.names, table[SOURCE].flatten(), strict=True)
    found = {name: np.asarray(column.fill_null(0)) for name, column in fields}
    found["time"] = parse_times(table[time], None) if time else np.zeros(len(table), np.int64)
    labels = [np.asarray(table[name]) for name in names] or [np.ones(len(table))]
    return found | {"labels": np.stack(labels, axis=1).astype(np.float32)}


def columns_of(file: Path) -> list[str]:
    with _opened(file, ()) as parquet:
        return list(parquet.schema_arrow.names)


def export_batches(file: Path, spec: Spec, wanted: Array, labels: Array) -> Iterator[Events]:
    """The rows in the mask `wanted`, before any join, each with its `id`, `position` and `arrived`.

    `labels` [n, K] take the place of the file's, since another file may know of later ones.
    """
    if not wanted.any():
        return
    data, time, start = spec.data, _time_column(file, spec), 0
    used = {*spec.columns(), EVENT_ID, SOURCE}
    used |= set(filter(None, (time, data.request_id, data.position, spec.train.teacher_column)))
    with _opened(file, (EVENT_ID, data.item_id)) as parquet:
        size = _VECTOR_ROWS if spec.vectors().keys() & columns_of(file) else BATCH_ROWS
        for batch in parquet.iter_batches(size, columns=[each for each in columns_of(file) if each in used]):
            own = slice(start, start := start + len(batch))
            if wanted[own].any():
                yield _events(file, spec, time, batch.filter(wanted[own]), labels[own][wanted[own]])


def _events(file: Path, spec: Spec, time: str | None, rows: pa.RecordBatch, labels: Array) -> Events:
    def parsed(name: str, parse: Callable[[pa.Array], Array]) -> Array:
        try:
            return parse(rows[name] if name in rows.column_names else pa.nulls(len(rows), pa.string()))
        except BadValue as error:
            event = rows[EVENT_ID][error.position].as_py()
            raise DataError(f"{file}, column {name!r}, event {event!r}: {error}") from error

    data, source = spec.data, rows[SOURCE]
    given = {name: each for name, each in spec.columns().items() if name in rows.column_names}
    columns = {name: parsed(name, partial(to_column, column=column)) for name, column in given.items()}
    columns |= {name: labels[:, [at]] for at, name in enumerate(data.further_labels, 1)}
    if data.position:
        columns[data.position] = parsed(data.position, partial(parse_outcome, data, data.position))
    facts = {
        "id": rows[EVENT_ID].to_pylist(),
        "position": np.maximum(*(source.field(name).fill_null(0) for name in ("position", "click_position"))),
        "arrived": np.asarray(source.field("arrived").fill_null(np.inf)),
    }
    if time:
        facts["time"] = parsed(time, partial(parse_times, csv=None))
    if data.request_id:
        as_keys = partial(to_column, column=CATEGORY)
        ids, users = parsed(data.request_id, as_keys), parsed(data.user_id or "", as_keys)
        facts["request"] = request_keys(ids[:, 0], users[:, 0], np.asarray(source.field("key")))
    if teacher := spec.train.teacher_column:
        facts |= {"teacher": parsed(teacher, parse_amounts)[:, 0], "view": np.ones(len(rows), bool)}
    return Events.of(columns, labels[:, 0], pa.table({name: rows[name] for name in given}), **facts)
