"""Reading a spec's logs, each joined on the users and the items."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import DataError, suggest
from coldrank.events.batch import Events
from coldrank.events.exported import ExportNote
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.store import id_column_of
from coldrank.features.table import Table
from coldrank.features.values import missing_column
from coldrank.spec import Spec
from coldrank.spec.data import Role
from coldrank_training.data.exports import columns_of
from coldrank_training.data.feedback import ExportedFeedback
from coldrank_training.data.files import Source
from coldrank_training.data.log import StoredLog
from coldrank_training.data.log_files import LogFiles
from coldrank_training.data.reading import log_batches
from coldrank_training.data.spellings import Spellings
from coldrank_training.data.tables import check_match, every_id, joined, over, read_table, without_ids
from coldrank_training.data.vectors import carried_forward, with_absences, without_vectors

Sides = dict[str, Table]  # by the id column that each table joins on


def sides_of(spec: Spec, users: Table, items: Table) -> Sides:
    return {key: table for key, table in ((spec.data.user_id, users), (spec.data.item_id, items)) if key}


def joined_batches(
    source: Source, spec: Spec, sides: Sides, spellings: Spellings | None = None, needs_teacher: bool = False
) -> Iterator[Events]:
    elsewhere = {name for table in sides.values() for name in table.columns}
    batches = log_batches(source, spec, elsewhere, needs_teacher)
    return _joined(with_absences(batches, spec, sides), spec, sides, spellings)


def _joined(batches: Iterable[Events], spec: Spec, sides: Sides, spellings: Spellings | None) -> Iterator[Events]:
    columns, sides = spec.columns(), {key: without_vectors(table, spec) for key, table in sides.items()}
    for batch in filter(len, batches):
        if spellings:
            spellings.note(batch.values, batch.columns)
        own = {name: batch.columns.get(name, missing_column(column, len(batch))) for name, column in columns.items()}
        for key, table in sides.items():
            own |= joined(own, key, table)
        outcomes = {name: batch.columns[name] for name in spec.data.outcomes}
        yield batch.with_columns({name: own[name] for name in columns} | outcomes)


class FurtherLog:
    """A log that is not trained on. Exports of feedback in it are read as in training, with each impression once."""

    def __init__(self, source: Source, spec: Spec) -> None:
        self._source, self._spec, files = source, spec, source.files()
        self.exports = {file: note for file in files if (note := ExportNote.of(file))}
        self._has_others = len(self.exports) < len(files)
        self.feedback = ExportedFeedback(spec, self.exports, None, set(self.exports), is_period=True)

    def require(self, name: str) -> None:
        """An export may lack any column that the feedback did not send, so reading one does not check for it."""
        known = {column for file in self.exports for column in columns_of(file)}
        if not self._has_others and name not in known:
            raise DataError(f"{self._source}: no column {name!r}{suggest(name, known)}")

    def batches(self, sides: Sides, spellings: Spellings | None = None) -> Iterator[Events]:
        spec, feedback = self._spec, self.feedback
        if self._has_others:
            own = joined_batches(replace(self._source, skipped=frozenset(self.exports)), spec, sides, spellings)
            for batch in map(feedback.without_deleted, own):
                feedback.note_logged(batch)
                yield batch
        yield from _joined(carried_forward(feedback.batches(self.exports), spec), spec, sides, spellings)


class LogReader:
    """With an `earlier` run's features, it reads only the rows which that run lacks, and adds to its tables."""

    def __init__(self, spec: Spec, root: Path, spellings: Spellings, earlier: FeatureSnapshot | None) -> None:
        self._spec, self._root, self._spellings, self._earlier = spec, root, spellings, earlier
        roles: tuple[tuple[Role, Entity], ...] = (("users", "user"), ("items", "item"))
        self._sources = {entity: source for role, entity in roles if (source := Source.of(spec.data, root, role))}
        self._sides = {
            source.key: read_table(source, spec.columns(entity), spellings) for entity, source in self._sources.items()
        }
        self.files = LogFiles(spec, root, earlier.origin if earlier else None)

    def table(self, entity: Entity, *logs: StoredLog | None) -> Table:
        """Every id of the side table, of these logs and of the earlier run, but for the deleted users."""
        if not (key := id_column_of(self._spec, entity)):
            return Table.empty()
        side, log = self._sides.get(key, Table.empty()), StoredLog.chain(filter(None, logs))
        table = every_id(key, self._spec.columns(entity), side, log)
        table = over(table, self._earlier.table(entity)) if self._earlier else table
        return without_ids(table, self.files.feedback.deleted_users) if entity == "user" else table

    def _tables(self, *logs: StoredLog) -> Sides:
        return {key: self.table(each, *logs) for each in ENTITIES if (key := id_column_of(self._spec, each))}

    def train_and_valid(self) -> tuple[StoredLog, StoredLog]:
        """Feedback often has only ids, so it is joined as a server joins it: on all that the other logs tell too."""
        sides = self._tables() if self._earlier else self._sides
        train = self._own("train", sides)
        for source in self._sources.values():
            check_match(source, self._sides[source.key], train, self._spellings)
        valid, exports = self._own("valid", sides), (self.files.exports("train"), self.files.exports("valid"))
        if not any(exports):
            return train, valid
        if not train and not self._earlier:
            self._check_columns(exports[0])
        sides = self._tables(train, valid)
        fed = (_joined(self.files.feedback.batches(each), self._spec, sides, self._spellings) for each in exports)
        return StoredLog.chain([train, StoredLog.of(next(fed))]), StoredLog.chain([valid, StoredLog.of(next(fed))])

    def _own(self, role: Role, sides: Sides) -> StoredLog:
        if not (source := self.files.own(role)):
            return StoredLog([])
        batches = joined_batches(source, self._spec, sides, self._spellings, role == "train" and not self._earlier)
        return StoredLog.of(self.files.new_rows(batches))

    def _check_columns(self, exports: list[Path]) -> None:
        known = {name for file in exports for name in columns_of(file)}
        for name in self._spec.columns():
            if name not in known and not any(name in table.columns for table in self._sides.values()):
                raise DataError(
                    f"{exports[-1]}: no column {name!r}. Feedback has only the columns that were sent with it, so add "
                    "the first log to data.train, or give a table of users or items that has the column"
                )

    def test(self) -> StoredLog | None:
        if not (source := Source.of(self._spec.data, self._root, "test")):
            return None
        sides = self._tables() if self._earlier else self._sides
        batches = FurtherLog(source, self._spec).batches(sides, self._spellings)
        return StoredLog.of(map(self.files.feedback.without_deleted, batches))

    def late_clicks(self, sides: Sides) -> StoredLog:
        return StoredLog.of(_joined(self.files.feedback.late_clicks(), self._spec, sides, None))
