"""A log's counters and histories, from a replay of its events through the feature store that also serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.counts import Counts
from coldrank.features.encoder import Encoder
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.store import FeatureStore
from coldrank.features.table import Table
from coldrank.features.values import MISSING
from coldrank.spec import Counter, Spec, is_timed
from coldrank_training.data.log import StoredLog

Store = TypeVar("Store", bound=FeatureStore)


def replayed(log: StoredLog, store: Store) -> tuple[StoredLog, Store]:
    """The rows in order of time, each with the counters and histories that it saw, and the store after them all."""

    def batches() -> Iterator[Events]:
        nonlocal store
        for events in log.in_time_order():
            counts, store = store.replay_counters(events.columns, events["time"], events["label"], events.views)
            lists, store = store.replay_histories(events.columns, events["time"], events["label"])
            yield events.with_columns(events.columns | counts | lists)

    with_past = StoredLog.of(batches())
    return with_past, store


def empty_store(spec: Spec, users: Table, items: Table, prior: float = 0.5) -> FeatureStore:
    """A store for all the spec's counters, histories and timed features, before any event. It can encode nothing."""
    names = [name for name, feature in spec.all_features().items() if isinstance(feature, Counter) or is_timed(feature)]
    widths = dict.fromkeys(spec.inputs(), 1)
    encoder = Encoder(spec, Statistics(features=tuple(names), widths=widths, edges={}, prior=prior), Vocabularies())
    timed = encoder.timed["user"] | encoder.timed["pair"]
    counts = {name: Counts.empty(getattr(timed.get(name), "row_width", 2)) for name in encoder.tallied}
    histories = {name: np.full((len(users), each.length), MISSING) for name, each in spec.histories().items()}
    return FeatureStore(encoder, Table(users.index, users.columns | histories), items, counts)


def time_span(log: StoredLog) -> tuple[int | None, int | None]:
    """The first and the last time, if the log has times."""
    spans = [(int(part.times.min()), int(part.times.max())) for part in log.only(()) if part.times is not None]
    return min((first for first, _ in spans), default=None), max((last for _, last in spans), default=None)


@dataclass(frozen=True)
class Timeline:
    log: StoredLog  # each row with the counters and histories that the events at smaller times had left
    users: Table  # with the histories after the log's last row
    counts: dict[str, Counts]  # likewise

    @classmethod
    def of(cls, spec: Spec, log: StoredLog, users: Table) -> "Timeline":
        """`users` has every user of the log."""
        store = empty_store(spec, users, Table.empty())
        if not store.counts and not spec.histories():
            return cls(log, users, {})
        with_past, store = replayed(log, store)
        latest = store.stored("user", users.index.keys, names=list(spec.histories()))
        return cls(with_past, Table(users.index, users.columns | latest), store.merged_counts())
