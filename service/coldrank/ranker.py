"""Scoring one user against many items, in-process."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import pyarrow as pa
from pydantic import ValidationError

from coldrank.all_items import AllItems, Selection, check_top_k
from coldrank.arrays import Frame, as_items, as_object, as_python
from coldrank.blend import Blend
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.private import private_bundle
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.encoding import RequestEncoder
from coldrank.engines.base import Device, Engine, EngineName, EngineOptions, Query
from coldrank.engines.native.engine import NativeEngine
from coldrank.engines.opening import open_engine
from coldrank.errors import OverloadError, RequestError, SpecError, StoreError, explain
from coldrank.explain import Explainer, check_explainable
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.encoder import Tensors
from coldrank.features.store import FeatureStore
from coldrank.features.values import Array, Columns, take
from coldrank.filters import Filters
from coldrank.heads import empty_scores, main_scores
from coldrank.ids import Ids
from coldrank.live.catalog import LiveCatalog, Standing
from coldrank.live.conversion import Converter
from coldrank.live.features import LiveFeatures
from coldrank.ranking import Ranking
from coldrank.request import MAX_CANDIDATES, Given, Id, Items, ScoreRequest, Sent, read_time
from coldrank.top_k import best_first

__all__ = ["Ranker", "Ranking", "TooManyToEncode"]

_ALL = slice(None)


class TooManyToEncode(Exception):
    """A request would take longer than its caller can wait where it is. Nothing costly has been done."""


class _Stopwatch:
    def __init__(self) -> None:
        self.seconds, self._last = {"features": 0.0, "network": 0.0, "top_k": 0.0}, time.perf_counter()

    def lap(self, stage: str) -> None:
        """Adds the time since the last lap to a stage."""
        last, self._last = self._last, time.perf_counter()
        self.seconds[stage] += self._last - last


@dataclass(slots=True)
class _Job:
    """A request that is being ranked, with all that its candidates share."""

    request: ScoreRequest
    live: LiveCatalog | None
    source: FeatureSnapshot
    user_columns: Columns
    user: Tensors
    moment: int | None  # in microseconds
    deadline: float | None
    most_encoded: int | None
    watch: _Stopwatch
    blend: Blend | None
    replied: Given | None = None  # the items of the reply, if they are to be explained
    rank_values: Array | None = None  # of the items of the reply, if there is a blend

    def values(self, scores: Array, bids: Array | None = None) -> Array:
        """What candidates are ranked by. One that has no score, which -1 marks, comes last."""
        main = main_scores(scores)
        if self.blend and main.min() >= 0:
            return self.blend(scores, bids)
        if self.blend:
            return np.where(main < 0, -np.inf, self.blend(np.where(main < 0, 1, scores.T).T, bids))
        return main if bids is None else np.where(main < 0, -1, main * bids)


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
        self._reader, self._first_row = self._encoder.reader, self._snapshot.term_rows.start
        self._filters, self._all = Filters(self.bundle.spec, self._reader), AllItems(self._snapshot.items)
        self._explain, self._heads = Explainer(self.bundle), self._snapshot.encoder.heads
        self._published: LiveCatalog | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close()

    def score(
        self,
        *,
        items: Items | Array | Mapping[str, Any] | Frame,
        user: dict[str, Any] | None = None,
        context: dict[str, Any] | None = None,
        top_k: int | None = None,
        bids: list[float] | Array | None = None,
        rank_by: dict[str, dict[str, float]] | None = None,
        where: dict[str, Any] | None = None,
        exclude: list[Id] | Array | None = None,
        time: str | float | datetime | None = None,
        explain: bool = False,
    ) -> Ranking:
        """The arguments are the keys of `POST /score`. Raises `RequestError`.

        A numpy array or a series may stand for any list, and a data frame for an object of columns.
        """
        document = {name: as_python(each) for name, each in (("top_k", top_k), ("bids", bids), ("exclude", exclude))}
        document |= {name: as_object(each) for name, each in (("user", user), ("context", context), ("where", where))}
        document |= {"items": as_items(items), "rank_by": rank_by, "time": time, "explain": explain}
        return self.rank(ScoreRequest.of(document))

    def rank(
        self,
        request: ScoreRequest,
        live: LiveCatalog | None = None,
        deadline: float | None = None,
        most_encoded: int | None = None,
        selection: Selection | None = None,
    ) -> Ranking:
        """`live` holds the changes to this bundle's tables and counters. `selection` is what `select` gave, if it has
        been called with this request and this `live` already.

        Raises `TooManyToEncode` if more than `most_encoded` ids would have to go through the item stage.
        """
        live = live or self.as_published()
        watch, source = _Stopwatch(), self._source(live)
        if request.explain:
            check_explainable(request, self.catalog_size(live) if request.is_for_all else request.size())
        moment = self._moment(request, live)
        user = self._encoder.columns(source, "user", self._reader.user(request.user, request.context), time=moment)
        labels = self.bundle.spec.data.labels
        blend = None if request.rank_by is None else Blend.of(request.rank_by, labels)
        job = _Job(request, live, source, user, self._encoder.user(user), moment, deadline, most_encoded, watch, blend)
        if request.is_for_all:
            selection = selection or self.select(request, live)
            (ids, scores), unknown, count = self._rank_all(job, selection), 0, len(selection.places)
        else:
            (ids, scores, unknown), count = self._rank_listed(job), request.size()
        watch.lap("top_k")
        ranking = Ranking(self.version, ids, scores, unknown, watch.seconds, count, None, labels, job.rank_values)
        if job.replied is not None:
            columns = self._encoder.everything(source, user, job.replied, moment)
            ranking.explanation = self._explain(request, source, columns, len(ids), moment)
        return ranking

    def _moment(self, request: ScoreRequest, live: LiveCatalog | None) -> int | None:
        """In microseconds. None stands for the time of the bundle's newest event."""
        if request.time is None:
            return None if live is None else live.features.clock
        return read_time(request.time, self.bundle.spec.data.csv, self._snapshot.origin.last_time)

    def _rank_listed(self, job: _Job) -> tuple[Sent, Array, int]:
        """The ids and scores of the reply, and the number of unknown candidates."""
        request, live = job.request, job.live
        items = self._reader.items(request.items, self._max_candidates)
        ids, bids = items.ids, None if request.bids is None else np.array(request.bids)
        if bids is not None and len(bids) != len(items.keys):
            raise RequestError("bids", f"has {len(bids)} values for {len(items.keys)} items")
        rows = self._snapshot.items.index.find(items.keys, self._threads)
        standing = Standing(lacking := rows < 0, lacking) if live is None else live.standing(items.keys, rows)
        unknown = int(np.count_nonzero(standing.unknown)) if self.bundle.spec.data.item_id else 0
        if request.is_filtered:
            kept = self._filters.passing(request, job.source, items, rows).nonzero()[0]
            ids, items, rows, bids = _ids_at(ids, kept), items.at(kept), rows[kept], _some(bids, kept)
            standing = Standing(standing.unknown[kept], standing.fresh[kept], _some(standing.slots, kept))
        job.replied = items if request.explain else None
        if not len(rows):
            job.rank_values = np.empty(0) if job.blend else None
            return [], empty_scores(0, self._heads), unknown

        gone = _deleted(job.source, items.keys, standing.unknown)
        scores = self._scores(job, items, rows, standing, gone, bids)
        if request.top_k is None:
            job.rank_values = _finite(job.values(scores, bids)) if job.blend else None
            if gone is not None:
                scores[gone] = 0
            return ids if isinstance(ids, Ids | np.ndarray) else list(ids), scores, unknown
        top_k = request.top_k if gone is None else min(request.top_k, len(rows) - int(gone.sum()))
        order = best_first(values := job.values(scores, bids), top_k)
        job.rank_values = values[order] if job.blend else None
        job.replied = job.replied and job.replied.at(order)
        return _ids_at(ids, order), scores[order], unknown

    def _rank_all(self, job: _Job, selection: Selection) -> tuple[Sent, Array]:
        """The ids and scores of the reply.

        It scores a chunk at a time, and keeps only the best so far. Among equal scores, the earlier place wins.
        """
        top_k = min(job.request.top_k or 0, len(selection.places))
        best, scores, values = np.empty(0, np.int64), empty_scores(0, self._heads), np.empty(0)
        for places in selection.chunks():
            if len(best) and job.deadline and time.perf_counter() > job.deadline:
                raise OverloadError("the deadline passed before the whole catalog was scored")
            keys, rows = selection.items(places)
            standing = selection.standing(places, keys, rows, job.live)
            found = self._scores(job, Given((), keys, {}, {}), rows, standing)
            worth = job.values(found)
            if len(best):
                better = (worth > values[-1]).nonzero()[0] if len(best) == top_k else _ALL
                worth = np.concatenate([values, worth[better]])
                places, found = np.concatenate([best, places[better]]), np.concatenate([scores, found[better]])
            order = best_first(worth, top_k)
            best, scores, values = places[order], found[order], worth[order]
            job.watch.lap("top_k")
        keys, rows = selection.items(best)
        job.rank_values = values if job.blend else None
        job.replied = Given((), keys, {}, {}) if job.request.explain else None
        return job.source.attributes.ids(keys, rows), scores

    def select(self, request: ScoreRequest, live: LiveCatalog | None = None) -> Selection:
        """The candidates of a request for all items. Raises `RequestError`."""
        if not self.bundle.spec.data.item_id:
            raise RequestError("items", 'the spec has no item id, so there is no catalog for "all" to rank')
        if request.top_k is None:
            raise RequestError("top_k", 'is required when `items` is "all"')
        if request.bids is not None:
            raise RequestError("bids", 'needs a list of items, one for each bid, and not "all"')
        source = self._source(live := live or self.as_published())
        selection = self._all.select(source, live, self._filters.read(request, source))
        check_top_k(request.top_k, len(selection.places), self._max_candidates)
        return selection

    def catalog_size(self, live: LiveCatalog | None = None) -> int:
        """The most candidates that "all" can have. An item that has been written may count twice."""
        return self._all.most(self._source(live))

    def ranks_all_itself(self) -> bool:
        """False where a request for all items is passed on, and so costs this process nothing per item."""
        return True

    def inputs(self, request: ScoreRequest, live: LiveCatalog | None = None) -> dict[Entity, Columns]:
        """What the encoder reads for a request: one row for the user, and one per item."""
        sides = self._reader.user(request.user, request.context), self._reader.items(request.items)
        source, moment = self._source(live), self._moment(request, live)
        return {
            entity: self._encoder.columns(source, entity, given, time=moment)
            for entity, given in zip(ENTITIES, sides, strict=True)
        }

    def as_published(self) -> LiveCatalog | None:
        """What stands in for the live state where there is none: for a delta, the items that differ from its base's."""
        if self._published is None and (delta := self.bundle.delta):
            catalog = self._of_the_base()
            self._published = catalog.with_features(replace(catalog.features, changed_items=delta.outdated_items))
        return self._published

    def _of_the_base(self) -> LiveCatalog:
        features = LiveFeatures(self._snapshot, Converter(self._snapshot, self.bundle.card.digits, 0), 0)
        return LiveCatalog(features, self.engine.prepare_items)

    def _source(self, live: LiveCatalog | None) -> FeatureSnapshot:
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
            some = items.at(at)
            tensors = self.engine.prepare_items(self._encoder.items(self._source(live), some, rows[at]))
            yield at, np.arange(len(some.keys), dtype=np.int32), tensors
        if live is not None and standing.slots is not None:
            if (at := _positions(cached & (standing.slots >= 0))) is not None:
                yield at, standing.slots[at], live.tensors
            cached &= standing.slots < 0
        if (at := _positions(cached)) is not None:
            yield at, rows[at] - self._first_row if self._first_row else rows[at], None

    def _scores(
        self,
        job: _Job,
        items: Given,
        rows: Array,
        standing: Standing,
        gone: Array | None = None,
        bids: Array | None = None,
    ) -> Array:
        """In order, with -1 for a candidate that is deleted, or that the engine has ruled out of the top k."""
        if job.most_encoded is not None and np.count_nonzero(standing.fresh) > job.most_encoded:
            raise TooManyToEncode
        pair = self._encoder.pair(job.source, job.user_columns, items, rows, job.moment)
        top_k, count = None if job.blend else job.request.top_k, len(rows)  # an engine ranks by the main label
        queries = [
            (at, Query(job.user, places, tensors, pair and take(pair, at), top_k, _some(bids, at), job.deadline))
            for at, places, tensors in self._groups(job.live, items, rows, standing, gone)
        ]
        job.watch.lap("features")
        scores = empty_scores(count, self._heads)
        scores.fill(-1)
        for at, query in queries:
            scored = self.engine.score(query)
            if scored.positions is None:
                scores[at] = scored.scores
            else:
                scores[np.arange(count)[at][scored.positions]] = scored.scores
        if np.count_nonzero(scores != scores):
            raise StoreError(f"model {self.version} gave a score that is not a number; export it again in fp32")
        job.watch.lap("network")
        return scores

    def warm_up(self, deadline: float | None = None) -> None:
        """Run every path once, so that no request pays for lazy set-up."""
        spec, count = self.bundle.spec, min(2000, self._max_candidates)
        known = self._snapshot.items.index.keys[self._snapshot.term_rows[:count]].tolist()
        live = self._of_the_base() if self.bundle.delta else None  # these scores need not be right
        for items in (known, [{spec.data.item_id: "\0"} if spec.data.item_id else {}] * count):
            self.rank(ScoreRequest.parse(orjson.dumps({"items": items, "top_k": 10})), live, deadline)
        pa.array([0])  # the first array imports pandas, if that is installed, which takes up to a second


def _deleted(source: FeatureStore, keys: Array, unknown: Array) -> Array | None:
    """bool [n], or None if no candidate has been deleted. One that has is among the unknown ones."""
    if not source.deletions["item"].tables or not unknown.any():
        return None
    gone = unknown.copy()
    gone[unknown] = source.is_deleted("item", keys[unknown])
    return gone if gone.any() else None


def _finite(values: Array) -> Array:
    """A deleted item's value is 0, or the lowest of the others if a blend makes any negative."""
    return np.asarray(np.maximum(values, values[np.isfinite(values)].min(initial=0)))


def _positions(mask: Array) -> Array | slice | None:
    """Where a mask is set, or None if nowhere. For all of it a slice, which selects without copying."""
    count = np.count_nonzero(mask)
    return None if not count else _ALL if count == len(mask) else mask.nonzero()[0]


def _ids_at(ids: Sent, positions: Array) -> Sent:
    return ids[positions] if isinstance(ids, Ids | np.ndarray) else [ids[at] for at in positions.tolist()]


def _some(values: Array | None, at: Array | slice) -> Array | None:
    return None if values is None else values[at]
