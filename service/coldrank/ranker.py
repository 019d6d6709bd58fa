"""Scoring one user against many items, in-process."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import ValidationError

from coldrank.bundle.assets import Assets
from coldrank.bundle.bundle import Bundle
from coldrank.engines.base import Device, Engine, EngineName, EngineOptions, Query, open_engine
from coldrank.errors import RequestError, SpecError, StoreError, explain
from coldrank.features.crosses import HALVES, Half
from coldrank.features.values import Array, Columns, take
from coldrank.request import MAX_CANDIDATES, Given, Items, Reader, ScoreRequest

if TYPE_CHECKING:
    from coldrank.live.overlay import Overlay


@dataclass(slots=True)
class Ranking:
    model: str  # the version that scored
    items: list[Any]  # ids as they were sent; positions in the request, if the spec has no item id
    scores: Array  # float32 click probabilities
    unknown_items: int
    seconds: dict[str, float] = field(default_factory=dict, compare=False)  # by stage

    def reply(self) -> dict[str, Any]:
        return {"model": self.model, "items": self.items, "scores": self.scores, "unknown_items": self.unknown_items}


def best_first(values: Array, count: int) -> Array:
    """The positions of the `count` largest values. Equal values keep their order."""
    if 2 * count >= len(values):
        return np.argsort(-values, kind="stable")[:count]
    near = (values >= np.partition(values, -count)[-count]).nonzero()[0]
    return np.asarray(near[np.argsort(-values[near], kind="stable")[:count]])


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
        engine: EngineName | Callable[[Bundle], Engine] = "onnxruntime",
        threads: int | None = None,
        sub_batch: int | None = None,
        max_candidates: int = MAX_CANDIDATES,
    ) -> None:
        """`engine` names one, or is a function that opens one with options of its own."""
        if not callable(engine):
            try:
                options = EngineOptions(device=device, engine=engine, threads=threads, sub_batch=sub_batch)
            except ValidationError as error:
                raise SpecError(explain(error)) from error
            engine = partial(open_engine, options=options)
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
        self.version = self.bundle.version
        self.engine = engine(self.bundle)
        self._max_candidates = max_candidates
        self._assets, self._encoder = self.bundle.assets, self.bundle.assets.encoder
        inputs = self._encoder.inputs
        wanted = [*inputs["user"], *inputs["item"]]
        self._reader = Reader(self.bundle.spec, wanted, self.bundle.card.digits, self._encoder.bags.values())
        counted = {operand for operands in self._encoder.counters["pair"].values() for operand in operands}
        self._counted_item_columns = [name for name in inputs["item"] if name in counted]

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

    def rank(self, request: ScoreRequest, overlay: "Overlay | None" = None) -> Ranking:
        """`overlay` holds live changes to this bundle's tables and counters."""
        started = time.perf_counter()
        user = self._reader.user(request.user, request.context)
        items = self._reader.items(request.items, self._max_candidates)
        bids = None if request.bids is None else np.array(request.bids)
        if bids is not None and len(bids) != len(items.keys):
            raise RequestError("bids", f"has {len(bids)} values for {len(items.keys)} items")
        if not len(items.keys):
            return Ranking(self.version, [], np.empty(0, np.float32), 0)

        rows = self._assets.items.index.find(items.keys)
        lacking, fresh = (rows < 0, rows < 0) if overlay is None else overlay.standing(items.keys, rows)
        groups = self._queries(overlay or self._assets, user, items, rows, fresh, request.top_k, bids)
        encoded = time.perf_counter()
        scores = self._scores(groups, len(rows))
        scored = time.perf_counter()

        if request.top_k is None:
            ids = list(items.ids)
        else:
            order = best_first(scores if bids is None else np.where(scores < 0, -1, scores * bids), request.top_k)
            ids, scores = list(map(items.ids.__getitem__, order.tolist())), scores[order]
        unknown = np.count_nonzero(lacking) if self.bundle.spec.data.item_id else 0
        seconds = {"features": encoded - started, "network": scored - encoded, "top_k": time.perf_counter() - scored}
        return Ranking(self.version, ids, scores, int(unknown), seconds)

    def inputs(self, request: ScoreRequest, overlay: "Overlay | None" = None) -> dict[Half, Columns]:
        """What the encoder reads for a request: one row for the user, and one per item."""
        source, found = overlay or self._assets, dict[Half, Columns]()
        sides = self._reader.user(request.user, request.context), self._reader.items(request.items)
        for half, given in zip(HALVES, sides, strict=True):
            columns = self._columns(source, half, given, self._assets.table(half).index.find(given.keys))
            found[half] = columns | source.counted(half, columns)
        return found

    def _columns(
        self, source: "Assets | Overlay", half: Half, given: Given, rows: Array, names: list[str] | None = None
    ) -> Columns:
        """A value in the request beats the table's."""
        lacking = [name for name in (self._encoder.inputs[half] if names is None else names) if not given.whole(name)]
        return given.over(source.stored(half, given.keys, rows, lacking))

    def _queries(
        self,
        source: "Assets | Overlay",
        user: Given,
        items: Given,
        rows: Array,
        fresh: Array,
        top_k: int | None,
        bids: Array | None,
    ) -> list[tuple[Array | slice, Query]]:
        """The candidates in up to two groups: those that the catalog holds as they are, and those to be encoded now."""
        encoder = self._encoder
        user_columns = self._columns(source, "user", user, self._assets.users.index.find(user.keys))
        user_tensors = encoder.encode_half("user", user_columns | source.counted("user", user_columns), 1)
        pair = None
        if encoder.counters["pair"]:
            both = user_columns | self._columns(source, "item", items, rows, self._counted_item_columns)
            pair = encoder.crosses.values(source.counted("pair", both))

        def query(at: Array | slice, item_rows: Array, tensors: Columns | None) -> tuple[Array | slice, Query]:
            share = None if bids is None else bids[at]
            return at, Query(user_tensors, item_rows, tensors, pair and take(pair, at), top_k, share)

        for name in items.columns:
            fresh |= ~items.gaps[name] if name in items.gaps else True
        if not fresh.any():
            return [query(slice(None), rows, None)]
        at, cached = fresh.nonzero()[0], (~fresh).nonzero()[0]
        some = Given((), items.keys[at], take(items.columns, at), take(items.gaps, at)) if len(cached) else items
        columns = self._columns(source, "item", some, rows[at])
        tensors = encoder.encode_half("item", columns | source.counted("item", columns), len(at))
        groups = [query(at, np.arange(len(at), dtype=np.int32), tensors)]
        return [*groups, query(cached, rows[cached], None)] if len(cached) else groups

    def _scores(self, groups: list[tuple[Array | slice, Query]], count: int) -> Array:
        """In request order, with -1 for any candidate that the engine has already ruled out of the top k."""
        scores = np.full(count, -1, np.float32)
        for at, query in groups:
            scored = self.engine.score(query)
            scores[at if scored.positions is None else np.arange(count)[at][scored.positions]] = scored.scores
        if np.isnan(scores).any():
            raise StoreError(f"model {self.version} gave a score that is not a number; export it again in fp32")
        return scores

    def warm_up(self) -> None:
        """Run every path once, so that no request pays for lazy set-up."""
        spec, count = self.bundle.spec, min(2000, self._max_candidates)
        known = self._assets.items.index.keys[:count].tolist()
        for items in (known, [{spec.data.item_id: "\0"} if spec.data.item_id else {}] * count):
            self.score(items=items, top_k=10)
