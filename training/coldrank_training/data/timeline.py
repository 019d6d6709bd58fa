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
from coldrank.spec import Counter, Spec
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


@dataclass(frozen=True)
class Timeline:
    log: StoredLog  # each row with the counters and histories that the events at smaller times had left
    users: Table  # with the histories after the log's last row
    counts: dict[str, Counts]  # likewise

    @classmethod
    def of(cls, spec: Spec, log: StoredLog, users: Table) -> "Timeline":
        """`users` has every user of the log."""
        counters = [name for name, feature in spec.all_features().items() if isinstance(feature, Counter)]
        if not counters and not spec.histories():
            return cls(log, users, {})
        widths = dict.fromkeys(spec.inputs("user", "context", "item"), 1)
        encoder = Encoder(
            spec, Statistics(features=tuple(counters), widths=widths, edges={}, prior=0.5), Vocabularies()
        )
        histories = {name: np.full((len(users), each.length), MISSING) for name, each in spec.histories().items()}
        store = FeatureStore(
            encoder, Table(users.index, histories), Table.empty(), dict.fromkeys(counters, Counts.empty())
        )
        with_past, store = replayed(log, store)
        latest = store.stored("user", users.index.keys, names=list(histories))
        return cls(with_past, Table(users.index, users.columns | latest), store.merged_counts())
