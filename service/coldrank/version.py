"""One version of the model, as it is served."""

import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.errors import StoreError
from coldrank.features.extended import added_keys
from coldrank.live import checkpoints
from coldrank.live.catalog import LiveCatalog
from coldrank.live.delays import Feed
from coldrank.live.event_log import check_label, follows
from coldrank.live.features import LiveFeatures
from coldrank.live.retention import dropped
from coldrank.live.settling import window_of
from coldrank.live.store import Backlog, Store
from coldrank.ranker import Ranker, Ranking
from coldrank.request import ScoreRequest


def _succeeds(delta: Bundle, other: Bundle) -> bool:
    """Whether the two have one base, and the delta keeps each value of an item in the row where the other has it."""
    mine, theirs = (added_keys(each.snapshot.encoder.vocabularies.item) for each in (delta, other))
    return delta.base.version == other.base.version and np.array_equal(mine[: len(theirs)], theirs)


class Version:
    """One warm model and its view of the live state. Its engine closes once the last request has let go of it."""

    def __init__(self, ranker: Ranker, store: Store | None, others: Iterable["Version"] = ()) -> None:
        """A delta takes over the view of one of the `others` that has its base, and need not build its own."""
        self.ranker, self._store, self._lock = ranker, store, threading.Lock()
        weakref.finalize(self, ranker.close)
        bundle = ranker.bundle
        # It has every write that this server has acknowledged. Reading it never waits, whatever became of the store.
        self.live: LiveCatalog | None = None
        self.backlog, self.synced_at = Backlog(0, None), time.monotonic()  # as of the last look at the store
        self.label_window = 0.0  # likewise
        if store:
            features = LiveFeatures.of(bundle.snapshot, bundle.card.digits, store)
            if not follows(bundle.snapshot.origin, store):
                raise StoreError(
                    f"{bundle.folder.source} has learned writes that --state lacks, so that is an earlier copy"
                )
            self.live = self._first_view(features, store, others)
            self.latest()
        else:
            ranker.as_published()

    def _first_view(self, features: LiveFeatures, store: Store, others: Iterable["Version"]) -> LiveCatalog:
        bundle, prepare = self.ranker.bundle, self.ranker.engine.prepare_items
        for other in others:
            if bundle.delta and (live := other.live) and _succeeds(bundle, other.ranker.bundle):
                snapshot = replace(live.features.snapshot, encoder=bundle.snapshot.encoder)
                learned = bundle.delta.learned_since(other.ranker.bundle.delta)
                taken = replace(
                    live.features, snapshot=snapshot, converter=features.converter, changed_items=(learned,)
                )
                return live.handed_over(prepare).with_features(taken)
        outdated = bundle.delta.outdated_items if bundle.delta else ()
        features = checkpoints.restore(replace(features, changed_items=(*features.changed_items, *outdated)), store)
        return LiveCatalog(features, prepare).with_features(features) if outdated else LiveCatalog(features, prepare)

    def latest(self) -> LiveFeatures:
        """With every write that the store has."""
        if self.live is None or self._store is None:
            raise StoreError("there is no live state; start the server with --state")
        asked, (head, backlog) = time.monotonic(), self._store.standing()
        with self._lock:
            if self.live.features.position < head:
                self.live = self._after_any_gap(self.live, self._store).caught_up(self._store)
                self.label_window = window_of(Feed.of(self._store), self.live.features.snapshot)
            if asked > self.synced_at:
                self.backlog, self.synced_at = backlog, asked
            return self.live.features

    @staticmethod
    def _after_any_gap(live: LiveCatalog, store: Store) -> LiveCatalog:
        """Events that were dropped before this worker had read them are in the checkpoint."""
        features = live.features
        check_label(store, features.snapshot.spec)
        if dropped(store) <= max(features.position, features.counted_to):
            return live
        return replace(live, features=checkpoints.restore(features, store))

    def rank(self, request: ScoreRequest, deadline: float | None = None, most_encoded: int | None = None) -> Ranking:
        return self.ranker.rank(request, self.live, deadline, most_encoded)
