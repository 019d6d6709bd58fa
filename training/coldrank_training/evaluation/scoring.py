"""Scoring a bundle's whole catalog on the engine that would serve it."""

import numpy as np

from coldrank.encoding import RequestEncoder
from coldrank.engines.base import Query
from coldrank.features.store import FeatureStore
from coldrank.features.values import MISSING, Array, Columns
from coldrank.heads import main_scores
from coldrank.ranker import Ranker
from coldrank.request import Given


class CatalogScorer:
    """Unlike the `Ranker` itself, it takes parsed values, and any later state of the bundle's feature store."""

    def __init__(self, ranker: Ranker) -> None:
        self._engine, self._encoder, self._spec = ranker.engine, RequestEncoder(ranker.bundle), ranker.bundle.spec
        keys = ranker.bundle.snapshot.items.index.keys
        self._items, self._rows = Given((), keys, {}, {}), np.arange(len(keys), dtype=np.int32)

    def __call__(self, store: FeatureStore, row: Columns, time: int | None = None) -> Array:
        """Each item's main score, for a request that has only the user's id and the context of a log's `row`."""
        user_id = self._spec.data.user_id
        sent = {name: row[name] for name in ([user_id] if user_id else self._spec.columns("user"))}
        sent |= {name: row[name] for name in self._spec.columns("context")}
        given = Given((), row[user_id][:, 0] if user_id else np.full(1, MISSING), sent, {})
        user, changed = self._encoder.columns(store, "user", given, time=time), None
        if store.changed_counts.keys() & store.encoder.counters["item"].keys():
            changed = self._engine.prepare_items(self._encoder.items(store, self._items, self._rows))
        pair = self._encoder.pair(store, user, self._items, self._rows, time)
        scored = self._engine.score(Query(self._encoder.user(user), self._rows, changed, pair))
        scores = main_scores(scored.scores)
        return scores if scored.positions is None else scores[np.argsort(scored.positions)]
