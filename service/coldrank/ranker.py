"""Scoring one user against many items, in-process."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
from pydantic import ValidationError

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.private import private_bundle
from coldrank.encoding import RequestEncoder
from coldrank.engines.base import Device, Engine, EngineName, EngineOptions, Query
from coldrank.engines.native.engine import NativeEngine
from coldrank.engines.opening import open_engine
from coldrank.errors import RequestError, SpecError, StoreError, explain
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.encoder import Tensors
from coldrank.features.store import FeatureStore
from coldrank.features.values import Array, Columns, take
from coldrank.ids import Ids
from coldrank.live.catalog import LiveCatalog, Standing
from coldrank.request import MAX_CANDIDATES, Given, Items, ScoreRequest
from coldrank.top_k import best_first

_ALL = slice(None)


class TooManyToEncode(Exception):
    """A request would take longer than its caller can wait where it is. Nothing costly has been done."""


@dataclass(slots=True)
class Ranking:
    model: str  # the version that scored
    items: Sequence[Any]  # ids as they were sent; positions in the request, if the spec has no item id
    scores: Array  # float32 click probabilities
    unknown_items: int
    seconds: dict[str, float] = field(default_factory=dict, compare=False)  # by stage

    def reply(self) -> dict[str, Any]:
        """The body of the reply, for orjson."""
        items = orjson.Fragment(self.items.json()) if isinstance(self.items, Ids) else self.items
        return {"model": self.model, "items": items, "scores": self.scores, "unknown_items": self.unknown_items}


class Ranker:
    """A bundle, ready to score. Any number of threads may share it.

    >>> Ranker("bundle").score(user={"user_id": 7}, items=[5239, 6831], top_k=1).items  # doctest: +SKIP
    [6831]
    """

    def __init__(
        self,
        bundle: str | Path | Bundle,
        *,
        device: Device = "auto",
        engine: EngineName | Callable[[Bundle], Engine] = "auto",
        native_path: str | None = None,
        threads: int | None = None,
        sub_batch: int | None = None,
        max_candidates: int = MAX_CANDIDATES,
    ) -> None:
        """`engine` names one, or is a function that opens one with options of its own."""
        if not callable(engine):
            try:
                options = EngineOptions(
                    device=device, engine=engine, native_path=native_path, threads=threads, sub_batch=sub_batch
                )
            except ValidationError as error:
                raise SpecError(explain(error)) from error
            engine = partial(open_engine, options=options)
        self.bundle = bundle if isinstance(bundle, Bundle) else private_bundle(bundle)
        self.version = self.bundle.version
        self.engine = engine(self.bundle)
        self._max_candidates = max_candidates
        self._threads = self.engine.concurrency if isinstance(self.engine, NativeEngine) else 1
        self._snapshot, self._encoder = self.bundle.snapshot, RequestEncoder(self.bundle)
        self._reader = self._encoder.reader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close()

    def score(
        self,
        *,
        items: Items,
        user: dict[str, Any] | None = None,
        context: dict[str, Any] | None = None,
        top_k: int | None = None,
        bids: list[float] | None = None,
    ) -> Ranking:
        """The arguments are the keys of `POST /score`. Raises `RequestError`."""
        return self.rank(
            ScoreRequest.of({"user": user, "context": context, "items": items, "top_k": top_k, "bids": bids})
        )

    def rank(
        self,
        request: ScoreRequest,
        live: LiveCatalog | None = None,
        deadline: float | None = None,
        most_encoded: int | None = None,
    ) -> Ranking:
        """`live` holds the changes to this bundle's tables and counters.

        Raises `TooManyToEncode` if more than `most_encoded` ids would have to go through the item stage.
        """
        started = time.perf_counter()
        user = self._reader.user(request.user, request.context)
        items = self._reader.items(request.items, self._max_candidates)
        bids, count = None if request.bids is None else np.array(request.bids), len(items.keys)
        if bids is not None and len(bids) != count:
            raise RequestError("bids", f"has {len(bids)} values for {count} items")
        if not count:
            return Ranking(self.version, [], np.empty(0, np.float32), 0)

        source = self._source(live)
        rows = self._snapshot.items.index.find(items.keys, self._threads)
        standing = Standing(lacking := rows < 0, lacking) if live is None else live.standing(items.keys, rows)
        if most_encoded is not None and np.count_nonzero(standing.fresh) > most_encoded:
            raise TooManyToEncode
        gone = _deleted(source, items.keys, standing.unknown)
        user_columns = self._encoder.columns(source, "user", user)
        user_tensors, pair = self._encoder.user(user_columns), self._encoder.pair(source, user_columns, items, rows)
        queries = [
            (
                at,
                Query(user_tensors, places, tensors, pair and take(pair, at), request.top_k, _some(bids, at), deadline),
            )
            for at, places, tensors in self._groups(live, items, rows, standing, gone)
        ]
        encoded = time.perf_counter()
        scores = self._scores(queries, count)
        scored = time.perf_counter()

        if request.top_k is None:
            ids = items.ids if isinstance(items.ids, Ids) else list(items.ids)
            scores = scores if gone is None else np.maximum(scores, 0)
        else:
            top_k = request.top_k if gone is None else min(request.top_k, count - int(gone.sum()))
            order = best_first(scores if bids is None else np.where(scores < 0, -1, scores * bids), top_k)
            ids = items.ids[order] if isinstance(items.ids, Ids) else [items.ids[at] for at in order.tolist()]
            scores = scores[order]
        unknown = np.count_nonzero(standing.unknown) if self.bundle.spec.data.item_id else 0
        seconds = {"features": encoded - started, "network": scored - encoded, "top_k": time.perf_counter() - scored}
        return Ranking(self.version, ids, scores, int(unknown), seconds)

    def inputs(self, request: ScoreRequest, live: LiveCatalog | None = None) -> dict[Entity, Columns]:
        """What the encoder reads for a request: one row for the user, and one per item."""
        sides = self._reader.user(request.user, request.context), self._reader.items(request.items)
        source = self._source(live)
        return {
            entity: self._encoder.columns(source, entity, given) for entity, given in zip(ENTITIES, sides, strict=True)
        }

    def _source(self, live: LiveCatalog | None) -> FeatureStore:
        return self._snapshot if live is None else live.features.snapshot

    def _groups(
        self, live: LiveCatalog | None, items: Given, rows: Array, standing: Standing, gone: Array | None
    ) -> Iterator[tuple[Array | slice, Array, Tensors | None]]:
        """The candidates by where their tensors are: made now, among the changed items, or in the bundle's catalog.

        Each group is its positions in the request, its rows in the tensors, and the tensors (None for the catalog's).
        """
        fresh = standing.fresh
        for name in items.columns:
            fresh = fresh | (~items.gaps[name] if name in items.gaps else True)
        cached = ~fresh
        if gone is not None:
            fresh, cached = fresh & ~gone, cached & ~gone
        if (at := _positions(fresh)) is not None:
            some = Given((), items.keys[at], take(items.columns, at), take(items.gaps, at))
            tensors = self.engine.prepare_items(self._encoder.items(self._source(live), some, rows[at]))
            yield at, np.arange(len(some.keys), dtype=np.int32), tensors
        if live is not None and standing.slots is not None:
            if (at := _positions(cached & (standing.slots >= 0))) is not None:
                yield at, standing.slots[at], live.tensors
            cached &= standing.slots < 0
        if (at := _positions(cached)) is not None:
            yield at, rows[at], None

    def _scores(self, queries: list[tuple[Array | slice, Query]], count: int) -> Array:
        """In request order, with -1 for a candidate that is deleted, or that the engine has ruled out of the top k."""
        scores = np.full(count, -1, np.float32)
        for at, query in queries:
            scored = self.engine.score(query)
            if scored.positions is None:
                scores[at] = scored.scores
            else:
                scores[np.arange(count)[at][scored.positions]] = scored.scores
        if np.count_nonzero(scores != scores):
            raise StoreError(f"model {self.version} gave a score that is not a number; export it again in fp32")
        return scores

    def warm_up(self, deadline: float | None = None) -> None:
        """Run every path once, so that no request pays for lazy set-up."""
        spec, count = self.bundle.spec, min(2000, self._max_candidates)
        known = self._snapshot.items.index.keys[:count].tolist()
        for items in (known, [{spec.data.item_id: "\0"} if spec.data.item_id else {}] * count):
            self.rank(ScoreRequest.of({"items": items, "top_k": 10}), deadline=deadline)


def _deleted(source: FeatureStore, keys: Array, unknown: Array) -> Array | None:
    """bool [n], or None if no candidate has been deleted. One that has is among the unknown ones."""
    if not source.deletions["item"].tables or not unknown.any():
        return None
    gone = unknown.copy()
    gone[unknown] = source.is_deleted("item", keys[unknown])
    return gone if gone.any() else None


def _positions(mask: Array) -> Array | slice | None:
    """Where a mask is set, or None if nowhere. For all of it a slice, which selects without copying."""
    count = np.count_nonzero(mask)
    return None if not count else _ALL if count == len(mask) else mask.nonzero()[0]


def _some(values: Array | None, at: Array | slice) -> Array | None:
    return None if values is None else values[at]
