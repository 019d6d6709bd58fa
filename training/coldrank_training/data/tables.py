"""Side tables: reading one, joining it to a log, and growing it into the table of every id."""

from collections.abc import Mapping

import numpy as np

from coldrank.errors import DataError, shown
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import (
    MISSING,
    Array,
    Columns,
    choose,
    is_missing,
    missing_column,
    stack,
    take,
    with_width,
)
from coldrank.kinds import kind_of
from coldrank.kinds.vector import ABSENT
from coldrank.spec import Column
from coldrank_training.data.files import Source
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog
from coldrank_training.data.reading import SheetReader
from coldrank_training.data.spellings import Spellings

_LEAST_MATCH = 0.05


def read_table(source: Source, columns: Mapping[str, Column], spellings: Spellings) -> Table:
    batches = []
    for sheet in source.sheets(columns):
        own = {name: column for name, column in columns.items() if sheet.matches(name)}
        reader = SheetReader(sheet, own, (source.key,))
        for values, batch in (reader.read(rows, source.key) for rows in reader.batches()):
            spellings.note(values, batch)
            batches.append(batch)
    whole = {
        name: stack([batch.get(name, missing_column(column, len(batch[source.key]))) for batch in batches])
        for name, column in columns.items()
        if any(name in batch for batch in batches)
    }
    keys = whole.pop(source.key)[:, 0]
    distinct, counts = np.unique(keys, return_counts=True)
    if len(distinct) < len(keys):
        example = shown(spellings.value(source.key, int(distinct[counts.argmax()])))
        raise DataError(
            f"{source}, column {source.key!r}: the id {example} is on {counts.max()} rows (repeated ids: "
            f"{(counts > 1).sum()}). A side table needs one row per id: remove the others"
        )
    return Table(KeyIndex(keys), whole)


def check_match(source: Source, table: Table, log: StoredLog, spellings: Spellings) -> None:
    named, matched, stranger = 0, 0, MISSING
    for part in log.only([source.key]):
        keys = part.columns[source.key][:, 0]
        keys = keys[keys != MISSING]
        others = keys[table.index.find(keys) < 0]
        named, matched = named + len(keys), matched + len(keys) - len(others)
        stranger = others[0] if len(others) else stranger
    if matched < _LEAST_MATCH * named:
        ours, theirs = (shown(spellings.value(source.key, int(key))) for key in (table.index.keys[0], stranger))
        raise DataError(
            f"{source}, column {source.key!r}: matches only {matched:,} of the log's {named:,} rows. Its ids "
            f"look like {ours} and the log's like {theirs}: check that this is the right table, and spell them alike"
        )


def joined(own: Columns, key: str, table: Table) -> Columns:
    """The table's columns at a log's rows. The log's `own` value wins wherever it has one."""
    rows = table.index.find(own[key][:, 0])
    return {name: _or_else(own.get(name), table.read(name, rows)) for name in table.columns}


def over(first: Table, second: Table) -> Table:
    """The ids and columns of both. The first table's value wins wherever it has one."""
    keys = np.r_[second.index.keys, first.index.keys[second.index.find(first.index.keys) < 0]]
    rows = first.index.find(keys)
    own = {name: first.read(name, rows) for name in first.columns}
    return Table(KeyIndex(keys), own | joined(own | {"": keys[:, None]}, "", second))


def without_ids(table: Table, keys: Array) -> Table:
    kept = ~np.isin(table.index.keys, keys)
    return table if kept.all() else Table(KeyIndex(table.index.keys[kept]), take(table.columns, kept))


def _or_else(first: Array | None, second: Array) -> Array:
    if first is None:
        return second
    return first if is_missing(second).all() else choose(~is_missing(first), first, second)


def every_id(key: str, columns: Mapping[str, Column], side: Table, log: StoredLog) -> Table:
    """The side table's ids, then the log's others. Where the side table has no value, the id's latest in the log."""
    logged = KeyCounts(1)
    for part in log.only([key]):
        logged.count(part.columns[key][:, 0])
    others = np.setdiff1d(logged.totals()[0], np.append(side.index.keys, MISSING))
    index = KeyIndex(np.concatenate([side.index.keys, others]))
    latest = {name: missing_column(column, len(index)) for name, column in columns.items() if name != key}
    known = joined({key: index.keys[:, None]}, key, side)
    gaps = {name: is_missing(known.get(name, column)) for name, column in latest.items()}
    gappy = [name for name in gaps if gaps[name].any()]
    newest = {name: np.full(len(index), np.iinfo(np.int64).min) for name in gappy}  # the time of each `latest` value
    for part in log.only([key, *gappy]) if gappy else ():
        owners = index.find(part.columns[key][:, 0])
        times = np.zeros(len(part), np.int64) if part.times is None else part.times
        for name in gappy:
            values, width = part.columns[name], max(part.columns[name].shape[1], latest[name].shape[1])
            rows = np.flatnonzero((owners >= 0) & gaps[name][owners] & ~is_missing(values))
            rows = rows[values[rows, 0] != ABSENT] if kind_of(columns[name]).is_vector else rows
            np.maximum.at(newest[name], owners[rows], times[rows])
            rows = rows[times[rows] == newest[name][owners[rows]]]
            latest[name] = with_width(latest[name], width)
            latest[name][owners[rows]] = with_width(values[rows], width)  # of rows with one time, the last one stays
    return Table(index, {name: _or_else(known.get(name), column) for name, column in latest.items()})
