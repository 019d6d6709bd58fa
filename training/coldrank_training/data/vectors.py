"""Keeping a dataset's vectors in its tables, and off the rows of its log."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import Array, is_missing, missing_column
from coldrank.features.vectors import id_columns_of
from coldrank.kinds.vector import ABSENT
from coldrank.spec import Similarity, Spec
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.tables import joined, over

_SAMPLE_ROWS, _SAMPLE_NUMBERS = 20_000, 1 << 24  # the most that the components are fitted on


def without_vectors(table: Table, spec: Spec) -> Table:
    """Its vectors are all missing. Rows that are made from it then read them from the whole table."""
    held = {name: column for name, column in spec.vectors().items() if name in table.columns}
    return Table(table.index, table.columns | {name: missing_column(each, len(table)) for name, each in held.items()})


def check_lengths(spec: Spec, tables: Sequence[Table], logs: Sequence[StoredLog]) -> None:
    """Each file has been checked by itself. This compares the files, and the two sides of each similarity."""
    lengths = {}
    for name in spec.vectors():
        found = {width for log in logs for width in log.widths(name)}
        for column in (table.columns[name] for table in tables if name in table.columns):
            shorter = column[~is_missing(column) & np.isnan(column[:, -1])][:1]
            found |= {column.shape[1], *np.isfinite(shorter).sum(axis=1).tolist()}
        if len(found := found - {1}) != 1:
            problem = (
                f"has vectors of {min(found):,} numbers in one file and of {max(found):,} in another" if found else ""
            )
            raise DataError(f"column {name!r}: {problem or 'no row has a vector'}. Mend it, or move it to data.ignore")
        lengths[name] = found.pop()
    for name, feature in spec.all_features().items():
        if isinstance(feature, Similarity) and len({lengths[each] for each in lengths.keys() & feature.similarity}) > 1:
            first, second = (f"{each!r} has {lengths[each]:,}" for each in feature.similarity)
            raise DataError(
                f"features.cross.{name}: compares vectors of one length, but {first} numbers and {second}. Take the "
                "similarity out: a model still learns how the two go together"
            )


def with_absences(batches: Iterable[Events], spec: Spec, sides: Mapping[str, Table]) -> Iterator[Events]:
    """Marks the rows whose file has an empty vector that no side table fills in. `sides` is by id column.

    Such a row must not read the vector that its id has on other rows, which may tell what happened later.
    """
    ids = id_columns_of(spec)
    for batch in batches:
        for name in ids.keys() & batch.columns.keys():
            gaps, side = np.flatnonzero(is_missing(batch.columns[name])), sides.get(ids[name], Table.empty())
            if name in side.columns and ids[name] in batch.columns:
                rows = side.index.find(batch.columns[ids[name]][gaps, 0])
                gaps = gaps[(rows < 0) | np.isnan(side.columns[name][rows, 0])] if len(side) else gaps
            batch.columns[name][gaps, 0] = ABSENT
        yield batch


def carried_forward(batches: Iterable[Events], spec: Spec) -> Iterator[Events]:
    """An export has a written vector on only some rows of its user or item. This gives it to their other rows."""
    ids, known = id_columns_of(spec), dict[str, Table]()
    for batch in batches:
        for name in (name for name, key in ids.items() if name in batch.columns and key in batch.columns):
            given = np.flatnonzero(~is_missing(batch.columns[name]))
            keys, firsts = np.unique(batch.columns[ids[name]][given, 0], return_index=True)
            if len(keys):
                table = Table(KeyIndex(keys), {name: batch.columns[name][given[firsts]]})
                known[name] = over(table, known.get(name, table))
            if name in known:
                batch = batch.with_columns(batch.columns | joined(batch.columns, ids[name], known[name]))
        yield batch


def without_copies(log: StoredLog, spec: Spec, *tables: Table) -> StoredLog:
    """The log without each vector that the table of its user or item has too."""
    ids = {name: key for name, key in id_columns_of(spec).items() if log.widths(name) - {1}}

    def thinned(part: Events, name: str) -> Array:
        own, table = part.columns[name], next(each for each in tables if name in each.columns)
        if own.shape[1] > 1:
            is_copy = (own == table.read(name, table.index.find(part.columns[ids[name]][:, 0]))).all(axis=1)
            own = np.where(is_copy[:, None], np.nan, own)
        return own if np.isfinite(own[:, 0]).any() else own[:, :1].copy()

    parts = (part.with_columns(part.columns | {name: thinned(part, name) for name in ids}) for part in log)
    return StoredLog.of(parts) if ids else log


def some_vectors(name: str, dataset: Dataset) -> Array:
    """A sample of a column's vectors, with none missing: one per user or item, or else those of some training rows."""
    random = np.random.default_rng(0)
    vectors = (dataset.users.columns | dataset.items.columns).get(name)
    if vectors is None:
        vectors = dataset.train.only([name]).draw(_SAMPLE_ROWS, random).columns[name]
    rows = random.permutation(np.flatnonzero(~is_missing(vectors)))
    vectors = vectors[np.sort(rows[: min(_SAMPLE_ROWS, _SAMPLE_NUMBERS // vectors.shape[1])])]
    if not vectors.any():
        raise DataError(
            f"column {name!r}: every vector of the training rows is missing or zero. Move it to data.ignore"
        )
    return np.asarray(vectors[vectors.any(axis=1)])
