"""What the users of each version of a split went on to do, summed from the event log.

Users are hashed into a fixed number of groups, and only the groups' totals are kept in the state. So the totals stay
small, say nothing of any one user, and outlast the events.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from coldrank.bundle.folder import name_of
from coldrank.bundle.listing import Split
from coldrank.events.batch import Events
from coldrank.features.values import MISSING, Array
from coldrank.live.bodies import MODEL
from coldrank.live.event_log import events_of, from_bytes, to_bytes
from coldrank.live.outcomes import before
from coldrank.live.store import Store
from coldrank.spec import Spec, Strict
from coldrank.traffic.assignment import Assignment
from coldrank.traffic.intervals import Estimate, Rate, estimate, lift

GROUPS = 1024
POSITIVES = "positives"  # the outcome of a spec without a label
_RECORD = "outcomes"


class Columns(Strict):
    """What the versions of a split share."""

    user_id: str | None
    label: str | None
    further_labels: tuple[str, ...]
    has_model: bool  # whether `model` is a column of the log's own, and so names no version

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cls(
            user_id=spec.data.user_id,
            label=spec.data.label,
            further_labels=tuple(spec.data.further_labels),
            has_model=MODEL in spec.inputs(),
        )


class _Notes(Strict):
    split: Split
    columns: Columns
    position: int
    unassigned: int = 0  # impressions that no version of the split can be said to have ranked


class Outcome(NamedTuple):
    number: int
    name: str
    rate: Estimate | None
    lift: Estimate | None  # over the control


@dataclass(frozen=True)
class Outcomes:
    notes: _Notes
    totals: Array  # float64 [1 + labels, versions, GROUPS]: the impressions, and the sum of each label

    @classmethod
    def stored(cls, store: Store) -> Self | None:
        """Those of the latest split, which may have ended."""
        if not (body := store.record(_RECORD)):
            return None
        table = from_bytes(body)
        notes = _Notes.model_validate_json(table.schema.metadata[b"notes"])
        return cls(notes, table["totals"].to_numpy().reshape(-1, len(notes.split.arms), GROUPS))

    @classmethod
    def of(cls, store: Store, split: Split, columns: Columns) -> Self:
        """With every event that the store has."""
        outcomes = cls.stored(store)
        if outcomes is None or outcomes.notes.split != split:
            notes = _Notes(split=split, columns=columns, position=_position_at(store, split.since))
            outcomes = cls(notes, np.zeros((2 + len(columns.further_labels), len(split.arms), GROUPS)))
        return outcomes._caught_up(store)

    def save(self, store: Store) -> None:
        """Unless another worker has got as far, or has gone on to a later split."""
        body = to_bytes(pa.table({"totals": self.totals.ravel()}, metadata={"notes": self.notes.model_dump_json()}))
        with store.exclusive():
            if (stored := self.stored(store)) is None or stored.progress < self.progress:
                store.keep({_RECORD: body})

    @property
    def progress(self) -> tuple[float, int]:
        return self.notes.split.since, self.notes.position

    def _caught_up(self, store: Store) -> Self:
        totals, position, unassigned = self.totals.copy(), self.notes.position, self.notes.unassigned
        assign, head = Assignment(self.notes.split), store.head()
        for batch in store.batches(position):
            events, position = events_of(batch), batch.end
            # A held impression counts at once. The copy that settles it later is the one that arrived before its write.
            is_new = (events["arrived"] == batch.arrived) & ~events["bot"]
            events = events.take(is_new & (events["arrived"] - events["delay"] >= self.notes.split.since))
            arms, groups = self._places(events, assign)
            known = arms >= 0
            unassigned += int(np.count_nonzero(events.views & ~known))
            further = [_added(events, name) for name in self.notes.columns.further_labels]
            for total, values in zip(totals, (events.views, events["label"], *further), strict=True):
                np.add.at(total, (arms[known], groups[known]), values[known].astype(float))
            if position >= head:
                break
        notes = self.notes.model_copy(update={"position": position, "unassigned": unassigned})
        return replace(self, notes=notes, totals=totals)

    def _places(self, events: Events, assign: Assignment) -> tuple[Array, Array]:
        """int64 [n]: each event's version by its position in the split, or -1, and its group.

        An event that names a model goes to that one, and any other to its user's. Without a user, it is the request
        that was assigned.
        """
        columns, split = self.notes.columns, self.notes.split
        users = events.columns[columns.user_id][:, 0] if columns.user_id in events.columns else None
        users = np.full(len(events), MISSING) if users is None else users
        units = np.where(users != MISSING, users, events["time"] if events.requests is None else events.requests)
        distinct, inverse = np.unique(units, return_inverse=True)
        groups = np.array([xxh3_64_intdigest(key.tobytes()) % GROUPS for key in distinct], np.int64)[inverse]
        arms = np.where(users != MISSING, np.array(list(map(assign, distinct.tolist())), np.int64)[inverse], -1)
        if not columns.has_model and (named := events.values.get(MODEL)) is not None:
            names = pc.utf8_trim_whitespace(named).fill_null("")
            spellings = (pa.array([arm.model, str(arm.number), name_of(arm.number)]) for arm in split.arms)
            fits = np.array([np.asarray(pc.is_in(names, each)) for each in spellings])
            is_own = (arms >= 0) & fits[arms, np.arange(len(arms))]  # one bundle may be two versions, in an A/A test
            by_name = np.where(fits.sum(axis=0) == 1, fits.argmax(axis=0), -1)
            arms = np.where(np.asarray(pc.equal(names, "")) | is_own, arms, by_name)
        return arms, groups

    def events(self) -> dict[int, int]:
        """The impressions of each version, or its positives."""
        return {arm.number: int(each.sum()) for arm, each in zip(self.notes.split.arms, self.totals[0], strict=True)}

    def estimates(self) -> Iterator[Outcome]:
        """A label's rate per impression. Positives have no impressions, so they are scaled to all of the traffic."""
        arms, columns, (views, *sums) = self.notes.split.arms, self.notes.columns, self.totals
        counts = views if columns.label else np.array([np.full(GROUPS, arm.share / 100 / GROUPS) for arm in arms])
        for name, totals in zip((columns.label or POSITIVES, *columns.further_labels), sums, strict=True):
            rates = [Rate(*each) for each in zip(totals, counts, strict=True)]
            for arm, rate in zip(arms, rates, strict=True):
                yield Outcome(arm.number, name, estimate(rate), None if rate is rates[0] else lift(rate, rates[0]))


def _added(events: Events, label: str) -> Array:
    """What each event adds to a further label's sum. One that reports it late also says what it was until then."""
    if label not in events.columns:
        return np.zeros(len(events))
    now = events.columns[label]
    return np.asarray((now - events.columns.get(before(label), now * ~events.views[:, None]))[:, 0])


def _position_at(store: Store, moment: float) -> int:
    """That of the last write of events before a moment."""

    def is_followed_by_later_ones(position: int) -> bool:
        batch = next(store.batches(position), None)
        return batch is None or batch.arrived >= moment

    return bisect_left(range(store.head()), True, key=is_followed_by_later_ones)
