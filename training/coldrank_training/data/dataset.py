"""From a spec and its files to the rows that a model is trained and judged on."""

from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from coldrank.bundle.origin import Origin
from coldrank.bundle.sample import Sample
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.table import Table
from coldrank.spec import Data, Spec
from coldrank.spec.data import Role
from coldrank_training.data.attributes import read_attributes
from coldrank_training.data.files import Source
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.log_reader import FurtherLog, LogReader, sides_of
from coldrank_training.data.sample import draw_sample
from coldrank_training.data.spellings import Spellings
from coldrank_training.data.split import CUTS, split_numbers
from coldrank_training.data.strays import sampled_times
from coldrank_training.data.vectors import check_lengths, without_copies, without_vectors

HELD_ROWS = 1_000_000  # of a validation or test split, which are kept in memory
_UNSHOWN_ROWS = 200_000  # and of its candidates that were not shown
_LABEL_FIX = "Check data.label, or leave it out if the log holds only clicks or purchases"


def load_dataset(
    spec: Spec, root: Path, earlier: FeatureSnapshot | None = None, earlier_sample: Sample | None = None
) -> Dataset:
    """Reads, joins, splits and checks the spec's files. Their paths are relative to `root`.

    With the features and the sample of an `earlier` run, it has only the rows which that run has not counted.
    """
    data, spellings = spec.data, Spellings(spec)
    if earlier_sample:
        spellings.note_sample(earlier_sample)
    reader, where = LogReader(spec, root, spellings, earlier), str(Source.of(data, root, "train"))
    (train, valid), test, notes = reader.train_and_valid(), reader.test(), list[str]()
    if earlier and not train:
        train, valid = valid, train
    if not train:
        problem = "has no row that the earlier run has not counted" if earlier else "has no row to learn from"
        raise DataError(". ".join([f"{where}: {problem}", *reader.files.notes()]))
    has_grown = bool(earlier or reader.files.feedback.last)
    if has_grown and _is_older(valid, train):
        notes.append("data.valid is older than the newest training rows, so it is learned, and those are held out")
        train, valid = StoredLog.chain([train, valid]), StoredLog([])
    if has_grown and test and _is_older(test, train):
        notes.append("data.test is left out, since it is older than the newest rows that are learned")
        test = None
    roles: tuple[tuple[Role, StoredLog | None], ...] = (("train", train), ("valid", valid), ("test", test))
    for role, log in roles:
        if log:
            check_labels(log.views, log.clicks, data.label, str(Source.of(data, root, role)))
    users, items = reader.table("user", train, valid, test), reader.table("item", train, valid, test)
    check_lengths(spec, (users, items), [train, valid, *filter(None, [test])])
    train, valid = (without_copies(log, spec, users, items) for log in (train, valid))
    test = test and without_copies(test, spec, users, items)
    every_row, held_out = StoredLog.chain([train, valid]), valid
    if not valid:
        cuts = CUTS[1:] if data.test or earlier else CUTS
        parts = train.divided(split_numbers(train, cuts, where), len(cuts) + 1)
        for name, part in zip(("training", "validation", "test"), parts, strict=False):
            fix = "Use a longer log, or split it yourself and give data.valid"
            check_labels(part.views, part.clicks, data.label, f"the {name} split of {where}", fix)
        train, valid, held_out = parts[0], parts[1], StoredLog.chain(parts[1:])
        test = parts[2] if len(parts) > 2 else test
    # A day's rows may well lack a rare label, and the newest lack one that comes late. The earlier run has learned it.
    for name, part in () if earlier else (("training", train), ("validation", valid)):
        _check_further_labels(data, part, name)

    def held(whole: StoredLog, name: str) -> Events:
        log = whole.shown()
        most = HELD_ROWS * log.part_rows // StoredLog.part_rows  # fewer, if each row has a vector of its own
        drawn = log.draw_requests(most) if data.request_id else log.draw(most, np.random.default_rng(0))
        if len(drawn) < len(log):
            notes.append(f"Figures for the {name} rows rest on a random {len(drawn):,} of the {len(log):,}")
        if log is whole or not data.request_id:
            return drawn
        some = whole.draw_requests(_UNSHOWN_ROWS)  # both draws take the smallest keys, so `drawn` has their other rows
        return Events.stack([drawn, some.take(~some.views)])

    sample = draw_sample(spec, train, users, items, spellings)
    validating, testing = held(valid, "validation"), held(test, "test") if test else None
    trained_items = without_vectors(reader.table("item", train, valid), spec)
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
        (*reader.files.notes(), *notes, *unread),
        attributes,
        reader.files.origin(),
        reader.late_clicks(sides_of(spec, users, items)),
        reader.files.feedback.deleted_since(earlier.origin if earlier else Origin()),
        reader.files.feedback.late_labels,
    )


def load_log(spec: Spec, pattern: Path | str, users: Table, items: Table) -> Events:
    """One more log, in memory and joined on the given tables. Its raw values are text, like those of feedback."""
    data = spec.data
    source = Source.log(data, Path(), str(pattern))
    unsampled = spec.model_copy(update={"data": data.model_copy(update={"negative_rate": 1.0})})
    batches = [
        Events.of(each.columns, each.labels, _as_text(each.values | _outcomes(data, each))).with_facts(
            time=each.times, request=each.requests, teacher=each.teacher, view=each.views
        )
        for each in FurtherLog(source, unsampled).batches(sides_of(spec, users, items))
    ]
    if not batches:
        raise DataError(f"{source}: has no impression whose label has matured")
    log = Events.stack(batches)
    check_labels(int(log.views.sum()), int(log["label"].sum()), data.label, str(source))
    return log


def _outcomes(data: Data, events: Events) -> dict[str, pa.ChunkedArray]:
    return {name: pa.chunked_array([pa.array(events.columns[name][:, 0], from_pandas=True)]) for name in data.outcomes}


def _as_text(values: dict[str, pa.ChunkedArray]) -> pa.Table:
    def text(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_nested(column.type):
            column = pa.array([None if value is None else orjson.dumps(value) for value in column.to_pylist()])
        return column.cast(pa.string())

    return pa.table({name: text(column) for name, column in values.items()})


def _is_older(log: StoredLog, train: StoredLog) -> bool:
    """Than the newest training rows, whose counts would then give its labels away."""
    return len(times := sampled_times(log)) > 0 and bool(np.median(times) < sampled_times(train)[-1])


def check_labels(rows: int, clicks: int, label: str | None, where: str, fix: str = _LABEL_FIX) -> None:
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
