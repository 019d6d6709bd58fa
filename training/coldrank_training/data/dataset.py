"""From a spec and its files to the rows that a model is trained and judged on."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.table import Table
from coldrank.spec import Section, Spec
from coldrank_training.data.files import Source
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.reading import log_batches
from coldrank_training.data.sample import draw_sample
from coldrank_training.data.spellings import Spellings
from coldrank_training.data.split import split
from coldrank_training.data.tables import check_match, every_id, joined, read_table

HELD_ROWS = 1_000_000  # of a validation or test split, which are kept in memory


def load_dataset(spec: Spec, root: Path) -> Dataset:
    """Reads, joins, splits and checks the spec's files. Their paths are relative to `root`."""
    data = spec.data
    spellings = Spellings((data.user_id, data.item_id))
    kinds: list[tuple[Section, str | None, str | None]] = [
        ("user", data.users, data.user_id),
        ("item", data.items, data.item_id),
    ]
    sources = {kind: Source(root, path, data.csv, key, is_log=False) for kind, path, key in kinds if path and key}
    sides = {source.key: read_table(source, spec.columns(kind), spellings) for kind, source in sources.items()}

    def read(pattern: str, is_training: bool = False) -> StoredLog:
        return _read_log(Source(root, pattern, data.csv, data.label), spec, sides, spellings, is_training)

    train = read(data.train, is_training=True)
    for source in sources.values():
        check_match(source, sides[source.key], train, spellings)
    valid, test = (read(pattern) if pattern else None for pattern in (data.valid, data.test))
    logs = [log for log in (train, valid, test) if log is not None]

    def table(section: Section, key: str | None, logs: list[StoredLog]) -> Table:
        return every_id(key, spec.columns(section), sides.get(key, Table.empty()), logs) if key else Table.empty()

    users, items = table("user", data.user_id, logs), table("item", data.item_id, logs)
    every_row = StoredLog.chain([train] if valid is None else [train, valid])
    if valid is None:
        where = str(root / data.train)
        parts = split(train, (0.8, 0.9) if test is None else (0.9,), where)
        for name, part in zip(("training", "validation", "test"), parts, strict=False):
            _check_labels(
                part,
                data.label,
                f"the {name} split of {where}",
                "Use a longer log, or split it yourself and give data.valid",
            )
        train, valid = parts[:2]
        test = parts[2] if test is None else test
    notes = []

    def held(log: StoredLog, name: str) -> Events:
        if len(log) > HELD_ROWS:
            notes.append(f"Figures for the {name} rows rest on a random {HELD_ROWS:,} of the {len(log):,}")
        return log.draw(HELD_ROWS, np.random.default_rng(0))

    sample = draw_sample(spec, train, users, items, spellings)
    validating, testing = held(valid, "validation"), held(test, "test") if test else None
    trained_items = table("item", data.item_id, [train, valid])
    return Dataset(train, validating, testing, users, items, sample, every_row, trained_items, tuple(notes))


def load_log(spec: Spec, pattern: Path | str, users: Table, items: Table) -> Events:
    """One more log, in memory and joined on the given tables."""
    data = spec.data
    sides = {key: table for key, table in ((data.user_id, users), (data.item_id, items)) if key}
    return _read_log(Source(Path(), str(pattern), data.csv, data.label), spec, sides, None, is_training=False).read()


def _read_log(
    source: Source, spec: Spec, sides: dict[str, Table], spellings: Spellings | None, is_training: bool
) -> StoredLog:
    """`sides` holds the side tables, by the id column that each joins on."""
    elsewhere = {name for table in sides.values() for name in table.columns}

    def with_sides(batch: Events) -> Events:
        columns = dict(batch.columns)
        for key, table in sides.items():
            columns |= joined(batch.columns, key, table)
        return replace(batch, columns={name: columns[name] for name in spec.columns("user", "context", "item")})

    log = StoredLog.of(map(with_sides, log_batches(source, spec, elsewhere, spellings, needs_teacher=is_training)))
    if not len(log):
        raise DataError(f"{source}: has no rows")
    _check_labels(log, spec.data.label, str(source), "Check data.label, and that the log keeps views without a click")
    return log


def _check_labels(log: StoredLog, label: str, where: str, fix: str) -> None:
    if log.clicks in (0, len(log)):
        raise DataError(
            f"{where}, column {label!r}: all {len(log):,} labels are {min(log.clicks, 1)}, but both classes are "
            f"needed. {fix}"
        )
