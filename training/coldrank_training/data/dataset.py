"""From a spec and its files to the rows that a model is trained and judged on."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.table import Table
from coldrank.features.values import missing_column
from coldrank.spec import Data, Section, Spec
from coldrank.spec.data import Role
from coldrank_training.data.attributes import read_attributes
from coldrank_training.data.files import Source
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.reading import log_batches
from coldrank_training.data.sample import draw_sample
from coldrank_training.data.spellings import Spellings
from coldrank_training.data.split import CUTS, split_numbers
from coldrank_training.data.tables import check_match, every_id, joined, read_table

HELD_ROWS = 1_000_000  # of a validation or test split, which are kept in memory
_UNSHOWN_ROWS = 200_000  # and of its candidates that were not shown
_LABEL_FIX = "Check data.label, or leave it out if the log holds only clicks or purchases"


def load_dataset(spec: Spec, root: Path) -> Dataset:
    """Reads, joins, splits and checks the spec's files. Their paths are relative to `root`."""
    data = spec.data
    spellings = Spellings(spec)
    roles: tuple[tuple[Role, Section], ...] = (("users", "user"), ("items", "item"))
    sources = {section: source for role, section in roles if (source := Source.of(data, root, role))}
    sides = {source.key: read_table(source, spec.columns(section), spellings) for section, source in sources.items()}

    def read(role: Role) -> StoredLog | None:
        if not (source := Source.of(data, root, role)):
            return None
        log = StoredLog.of(_joined_batches(source, spec, sides, spellings, needs_teacher=role == "train"))
        _check_labels(log.views, log.clicks, data.label, str(source))
        return log

    train = read("train")
    assert train is not None
    for source in sources.values():
        check_match(source, sides[source.key], train, spellings)
    valid, test = read("valid"), read("test")

    def table(section: Section, key: str | None, *logs: StoredLog | None) -> Table:
        log = StoredLog.chain(filter(None, logs))
        return every_id(key, spec.columns(section), sides.get(key, Table.empty()), log) if key else Table.empty()

    users, items = table("user", data.user_id, train, valid, test), table("item", data.item_id, train, valid, test)
    every_row = StoredLog.chain(filter(None, (train, valid)))
    held_out = valid or StoredLog([])
    if valid is None:
        where, cuts = str(root / data.train), CUTS if test is None else CUTS[1:]
        parts = train.divided(split_numbers(train, cuts, where), len(cuts) + 1)
        for name, part in zip(("training", "validation", "test"), parts, strict=False):
            fix = "Use a longer log, or split it yourself and give data.valid"
            _check_labels(part.views, part.clicks, data.label, f"the {name} split of {where}", fix)
        train, valid, held_out = parts[0], parts[1], StoredLog.chain(parts[1:])
        test = parts[2] if test is None else test
    for name, part in (("training", train), ("validation", valid)):
        _check_further_labels(data, part, name)
    notes = []

    def held(whole: StoredLog, name: str) -> Events:
        log = whole.shown()
        drawn = log.draw_requests(HELD_ROWS) if data.request_id else log.draw(HELD_ROWS, np.random.default_rng(0))
        if len(drawn) < len(log):
            notes.append(f"Figures for the {name} rows rest on a random {len(drawn):,} of the {len(log):,}")
        if log is whole or not data.request_id:
            return drawn
        some = whole.draw_requests(_UNSHOWN_ROWS)  # both draws take the smallest keys, so `drawn` has their other rows
        return Events.stack([drawn, some.take(~some.views)])

    sample = draw_sample(spec, train, users, items, spellings)
    validating, testing = held(valid, "validation"), held(test, "test") if test else None
    trained_items = table("item", data.item_id, train, valid)
    attributes, unread = read_attributes(spec, root, sample.item_ids)
    return Dataset(
        train,
        validating,
        testing,
        users,
        items,
        sample,
        every_row,
        held_out,
        trained_items,
        (*notes, *unread),
        attributes,
    )


def load_log(spec: Spec, pattern: Path | str, users: Table, items: Table) -> Events:
    """One more log, in memory and joined on the given tables. Its raw values are text, like those of feedback."""
    data = spec.data
    sides = {key: table for key, table in ((data.user_id, users), (data.item_id, items)) if key}
    source = Source.log(data, Path(), str(pattern))
    batches = [
        Events.of(each.columns, each.labels, _as_text(each.values)).with_facts(
            time=each.times, request=each.requests, teacher=each.teacher, view=each.views
        )
        for each in _joined_batches(source, spec, sides)
    ]
    log = Events.stack(batches)
    _check_labels(int(log.views.sum()), int(log["label"].sum()), data.label, str(source))
    return log


def _as_text(values: dict[str, pa.ChunkedArray]) -> pa.Table:
    def text(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_nested(column.type):
            column = pa.array([None if value is None else orjson.dumps(value) for value in column.to_pylist()])
        return column.cast(pa.string())

    return pa.table({name: text(column) for name, column in values.items()})


def _joined_batches(
    source: Source, spec: Spec, sides: dict[str, Table], spellings: Spellings | None = None, needs_teacher: bool = False
) -> Iterator[Events]:
    """`sides` holds the side tables, by the id column that each joins on."""
    columns = spec.columns()
    elsewhere = {name for table in sides.values() for name in table.columns}
    for batch in log_batches(source, spec, elsewhere, needs_teacher):
        if spellings:
            spellings.note(batch.values, batch.columns)
        own = {name: batch.columns.get(name, missing_column(column, len(batch))) for name, column in columns.items()}
        for key, table in sides.items():
            own |= joined(own, key, table)
        outcomes = {name: batch.columns[name] for name in spec.data.outcomes}
        yield batch.with_columns({name: own[name] for name in columns} | outcomes)


def _check_labels(rows: int, clicks: int, label: str | None, where: str, fix: str = _LABEL_FIX) -> None:
    if label and clicks in (0, rows):
        raise DataError(
            f"{where}, column {label!r}: all {rows:,} labels are {min(clicks, 1)}, but both classes are needed. {fix}"
        )


def _check_further_labels(data: Data, log: StoredLog, split: str) -> None:
    for name in data.further_labels:
        shown = (part.columns[name][part.views] for part in log.only([name]))
        ends = {float(end) for values in shown if len(values) for end in (values.min(), values.max())}
        if len(ends) == 1:
            raise DataError(
                f"column {name!r}: the label is {ends.pop():g} on all the {split} rows, so nothing can be learned or "
                "measured for it. Use a longer log, or take it out of data.label"
            )
