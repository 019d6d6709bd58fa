"""Side tables: reading one, joining it to a log, and growing it into the table of every id."""

from collections.abc import Mapping, Sequence

import numpy as np

from coldrank.errors import DataError, shown
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Array, Columns, choose, is_missing, missing_column
from coldrank.spec import Column
from coldrank_training.data.files import Source
from coldrank_training.data.log import Log
from coldrank_training.data.reading import stack, table_batches
from coldrank_training.data.spellings import Spellings

_LEAST_MATCH = 0.05


def read_table(source: Source, columns: Mapping[str, Column], spellings: Spellings) -> Table:
    batches = list(table_batches(source, columns, spellings))
    if not batches:
        raise DataError(f"{source}: has no rows")
    whole = {name: stack([batch[name] for batch in batches]) for name in batches[0]}
    keys = whole.pop(source.key)[:, 0]
    distinct, counts = np.unique(keys, return_counts=True)
    if len(distinct) < len(keys):
        example = shown(spellings.value(source.key, int(distinct[counts.argmax()])))
        raise DataError(
            f"{source}, column {source.key!r}: the id {example} is on {counts.max()} rows (repeated ids: "
            f"{(counts > 1).sum()}). A side table needs one row per id: remove the others"
        )
    return Table(KeyIndex(keys), whole)


def check_match(source: Source, table: Table, log: Log, spellings: Spellings) -> None:
    keys = log.columns[source.key][:, 0]
    keys = keys[keys != MISSING]
    found = table.index.find(keys) >= 0
    if found.sum() < _LEAST_MATCH * len(keys):
        ours, theirs = (shown(spellings.value(source.key, int(ids[0]))) for ids in (table.index.keys, keys[~found]))
        raise DataError(
            f"{source}, column {source.key!r}: matches only {found.sum():,} of the log's {len(keys):,} rows. Its ids "
            f"look like {ours} and the log's like {theirs}: check that this is the right table, and spell them alike"
        )


def joined(own: Columns, key: str, table: Table) -> Columns:
    """The table's columns at a log's rows. The log's `own` value wins wherever it has one."""
    rows = table.index.find(own[key][:, 0])
    return {name: _or_else(own.get(name), table.read(name, rows)) for name in table.columns}


def _or_else(first: Array | None, second: Array) -> Array:
    return second if first is None else choose(~is_missing(first), first, second)


def every_id(key: str, columns: Mapping[str, Column], side: Table, logs: Sequence[Log]) -> Table:
    """The side table's ids, then the logs' others. Where the side table has no value, the id's latest in the logs."""
    keys = np.concatenate([log.columns[key][:, 0] for log in logs])
    others = np.setdiff1d(keys, np.append(side.index.keys, MISSING))
    index = KeyIndex(np.concatenate([side.index.keys, others]))
    times = [log.times for log in logs if log.times is not None]
    newest_first = (np.argsort(np.concatenate(times), kind="stable") if times else np.arange(len(keys)))[::-1]
    owners = index.find(keys)[newest_first]
    side_rows = side.index.find(index.keys)
    table = {}
    for name, column in columns.items():
        if name == key:
            continue
        known = side.read(name, side_rows) if name in side.columns else missing_column(column, len(index))
        gaps = is_missing(known)
        if gaps.any():
            logged = stack([log.columns[name] for log in logs])
            usable = np.flatnonzero((owners >= 0) & gaps[owners] & ~is_missing(logged)[newest_first])
            ids, first = np.unique(owners[usable], return_index=True)
            latest = np.zeros(len(index), np.int64)
            latest[ids] = newest_first[usable[first]]
            known = choose(np.isin(np.arange(len(index)), ids), logged[latest], known)
        table[name] = known
    return Table(index, table)
