"""Drafting a spec from the files alone."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from coldrank.errors import DataError, SpecError, explain, suggest
from coldrank.events.exported import ExportNote
from coldrank.features.index import KeyIndex
from coldrank.spec import Data, Feature, Format, Section, Since, Spec
from coldrank.spec.data import Role
from coldrank.spec.features import SECTIONS
from coldrank_training.data.content import TEXT, content_proposals
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.files import Source
from coldrank_training.data.kinds import CATEGORY, TIME, Guess
from coldrank_training.data.placement import Aside, Placer, is_flag, useless
from coldrank_training.data.profile import Profile, Profiled, profile
from coldrank_training.data.propose import CrossableColumn, propose
from coldrank_training.data.propose_timed import Proposal
from coldrank_training.data.sheet import folded
from coldrank_training.data.time_columns import is_written_later

_WRITTEN_LATER = Aside("a time that lies after many of its events, so it may give them away, as a last visit would")
_CANDIDATE = (
    "seems to come from retrieval, so send it with each candidate; --ignore it if it is known only after ranking"
)
_POSITION = "seems to be the slot that the item was shown in: it explains clicks in training, and no request sends it"


@dataclass(frozen=True)
class Draft:
    spec: Spec
    ignored: dict[str, str]  # why each column of `data.ignore` is there
    notes: dict[str, str]  # what to know about a feature's kind or place
    possible_labels: tuple[str, ...] = ()  # the log's columns of yes and no, where no label was named


@dataclass
class _Plan:
    placed: dict[str, tuple[Section, Profiled]] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def known_as(self, name: str) -> str | None:
        return next((other for other in self.placed if folded(other) == folded(name)), None)

    def add(self, column: Profiled, place: Section | Aside) -> None:
        if isinstance(place, Aside):
            unreadable = column.guess.note if column.is_time else ""
            self.ignored[column.name] = unreadable or place.reason
            return
        if column.is_prose and place in ("item", "context"):
            column.guess = Guess(TEXT, "read as words, which tell about a value that is new")
        self.placed[column.name] = (place, column)
        if column.guess.note:
            self.notes[column.name] = column.guess.note


def draft_spec(
    data: Data, root: Path, context: Collection[str] = (), candidate: Collection[str] = (), teacher: str | None = None
) -> Draft:
    """`data.ignore`, `context` and `candidate` are the user's own choices, and `teacher` is their ranker's column.

    Paths in `data` are relative to `root`.
    """
    _checked(data, {"context": {"\0": CATEGORY}}, teacher)
    roles: tuple[Role, ...] = ("train", "users", "items")
    profiles = {role: profile(source, data, teacher) for role in roles if (source := Source.of(data, root, role))}
    log, plan = profiles["train"], _Plan()
    data = data.model_copy(update={"objectives": log.objectives | data.objectives})
    _place_as_asked(plan, log, {"context": context, "candidate": candidate})
    sides: list[tuple[Section, Role, str | None]] = [("item", "items", data.item_id), ("user", "users", data.user_id)]
    for section, role, _ in sides:
        if role in profiles:
            _place_side_table(plan, section, profiles[role])
    placer = Placer(log, data)
    unplaced = [column for name, column in log.columns.items() if not plan.known_as(name)]
    if not data.position and (position := placer.position(unplaced)):
        data, plan.notes[position.name] = data.model_copy(update={"position": position.name}), _POSITION
        del log.columns[position.name]
    _place_log(plan, log, data, root, placer)
    _set_later_times_aside(plan, profiles)
    for name in data.ignore:
        if name not in plan.ignored:
            free = [*plan.placed, *plan.ignored]
            raise SpecError(f"--ignore: {name!r} is no free column of these files{suggest(name, free)}")

    ignored = {name: reason for name, reason in plan.ignored.items() if name not in plan.placed}
    features: dict[Section, dict[str, Feature]] = {section: {} for section in SECTIONS}
    for section, _, key in sides:
        if key:
            features[section][key] = CATEGORY
    for name, (section, column) in plan.placed.items():
        age = f"since_{name}"
        if (
            column.guess.column == TIME
            and data.time
            and section != "candidate"
            and age not in (*plan.placed, *plan.ignored, *_roles(data))
        ):
            features[section][age] = Since(since=name)
        else:
            features[section][name] = column.guess.column
    if not any(features.values()):
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in ignored.items())
        raise DataError(f"{Source.of(data, root, 'train')}: no column is left to be a feature. {reasons}")
    _add_proposals(features, plan, data, log, _is_split_by_time(data, root, log, teacher))
    formats = {role: format for role, each in profiles.items() if (format := _stated(each, ignored)) != Format()}
    spec = _checked(data.model_copy(update={"ignore": tuple(ignored), "formats": formats}), features, teacher)
    if log.is_short:
        load_dataset(spec, root)
    flags = (name for name, each in log.columns.items() if name in ignored and _may_be_a_label(each))
    return Draft(spec, ignored, plan.notes, () if data.label else tuple(flags))


def _roles(data: Data) -> tuple[str | None, ...]:
    return *data.labels, data.position, data.time, data.user_id, data.item_id, data.request_id


def _may_be_a_label(column: Profiled) -> bool:
    return column.distinct == 2 and (is_flag(column) or set(np.unique(column.values)) == {-1, 1})


def _stated(source: Profile, ignored: Collection[str]) -> Format:
    """A column that was set aside keeps its place among the `numeric` ones, in case the user makes it a feature."""
    columns = source.columns.values()
    codes = (each.name for each in columns if each.is_numeric and not each.kind.is_amount)
    marks = {each.name: each.decimal for each in columns if each.decimal and each.name not in ignored}
    changes = {"numeric": (*(source.format.numeric or ()), *codes) or None, "decimal": source.format.decimal | marks}
    return source.format.model_copy(update=changes)


def _checked(data: Data, features: dict[Section, dict[str, Feature]], teacher: str | None) -> Spec:
    try:
        return Spec.model_validate({"data": data, "features": features, "train": {"teacher_column": teacher}})
    except ValidationError as error:
        raise SpecError(explain(error)) from error


def _place_as_asked(plan: _Plan, log: Profile, asked: dict[Section, Collection[str]]) -> None:
    for section, names in asked.items():
        for name in names:
            column = next((column for column in log.columns.values() if folded(column.name) == folded(name)), None)
            if column is None or plan.placed.get(column.name, (section,))[0] != section:
                free = log.columns.keys() - plan.placed.keys()
                raise SpecError(f"--{section}: {name!r} is no free column of the log{suggest(name, free)}")
            column.settle(slice(None))
            plan.add(column, section)


def _place_side_table(plan: _Plan, section: Section, table: Profile) -> None:
    plan.ignored |= table.unusable
    for column in table.columns.values():
        if other := plan.known_as(column.name):
            plan.notes[other] = f"the {section}s table has such a column too, which is left out; rename it to use both"
        else:
            column.settle(slice(None))
            plan.add(column, section if column.is_prose and section == "item" else useless(column) or section)


def _place_log(plan: _Plan, log: Profile, data: Data, root: Path, placer: Placer) -> None:
    plan.ignored |= log.unusable
    lacking: dict[str, str] = {}
    for pattern in filter(None, (data.valid, data.test)):
        sheets = list(Source.log(data, root, pattern).sheets(()))
        lacking |= {name: Path(pattern).name for name in log.columns if not any(each.matches(name) for each in sheets)}
    reasons = {name: f"{file!r} lacks it" for name, file in lacking.items()}
    for note in filter(None, map(ExportNote.of, Source.log(data, root, data.train).files())):
        reasons[note.ranked_by or ""] = "names the version that ranked the event"
    for name, column in log.columns.items():
        if not plan.known_as(name):
            plan.add(column, Aside(reasons[name]) if name in reasons else placer.place(column))
            if name in plan.placed and plan.placed[name][0] == "candidate":
                plan.notes[name] = _CANDIDATE


def _set_later_times_aside(plan: _Plan, profiles: dict[Role, Profile]) -> None:
    """A table is exported after its log, so a time in it may tell what happened after an event."""
    log = profiles["train"]
    for source in profiles.values() if log.times is not None else ():
        for name, column in source.columns.items():
            section, placed = plan.placed.get(name, (None, None))
            if placed is not column or section == "context" or column.guess.column != TIME:
                continue
            moments = column.values[:, 0]
            for key, ids in source.ids.items() if source is not log else ():
                distinct, first = np.unique(ids.values[:, 0], return_index=True)
                moments = np.append(moments[first], np.nan)[KeyIndex(distinct).find(log.ids[key].values[:, 0])]
            assert log.times is not None
            if is_written_later(moments, log.times / 1e6):
                del plan.placed[name]
                plan.add(column, _WRITTEN_LATER)


def _is_split_by_time(data: Data, root: Path, log: Profile, teacher: str | None) -> bool:
    """Whether most validation rows come after nearly all the training rows, which a split per user breaks."""
    if log.times is None or not (source := Source.of(data, root, "valid")):
        return True
    times = profile(source, data, teacher).times
    return times is not None and bool(np.median(times) > np.quantile(log.times, 0.95))


def _add_proposals(
    features: dict[Section, dict[str, Feature]], plan: _Plan, data: Data, log: Profile, is_split_by_time: bool
) -> None:
    candidates = [
        CrossableColumn.of(name, section, column.kind.is_list, column.values)
        for name, (section, column) in plan.placed.items()
        if column.kind.keyed and section != "candidate" and column.guess.column != TEXT
    ]
    taken = {*plan.placed, *plan.ignored, *_roles(data), *(name for each in features.values() for name in each)}

    def add(proposals: Iterable[Proposal]) -> None:
        for section, name, feature in proposals:
            if name not in taken:
                features[section][name] = feature
                taken.add(name)

    add(propose(data, candidates, log, is_split_by_time))
    add(content_proposals(data, features, {name: column.length for name, (_, column) in plan.placed.items()}))
