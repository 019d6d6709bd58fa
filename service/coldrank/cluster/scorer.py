"""The replica that runs the network. It holds model versions, each with the terms of its own shard of the catalog."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.private import private_bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.bundle.shard import Shard
from coldrank.cluster.parts import shortlist
from coldrank.cluster.settings import ClusterSettings
from coldrank.engines import driver
from coldrank.engines.base import Query, Scored
from coldrank.errors import ColdrankError, OverloadError, StateError, StoreError
from coldrank.http.logs import log_as_json
from coldrank.live.opening import open_store
from coldrank.live.pacing import paced
from coldrank.live.store import Store
from coldrank.ranker import Ranker
from coldrank.ranking import Ranking
from coldrank.request import ScoreRequest
from coldrank.s3 import S3OutageError, is_s3
from coldrank.version import Version

log = logging.getLogger("coldrank")
Result = TypeVar("Result")
LEASE_SECONDS = 30.0  # for which a version stays loaded without word from a front that serves it
_STATE_SECONDS = 0.1  # between looks; a request that needs a newer write does not wait for the next
_ANYONE = ""  # the holder of a lease that no front has asked for yet


class Model(NamedTuple):
    """A version, as a front names it."""

    version: str
    path: Path


class Progress(NamedTuple):
    """How far a front has read the live state."""

    store: str
    position: int


class _Loaded:
    """One warm version. Its engine closes once the last part has let go of it."""

    def __init__(
        self, bundle: Bundle, settings: ClusterSettings, store: Store | None, others: Iterable[Version] = ()
    ) -> None:
        ranker = Ranker(
            bundle,
            device=settings.device,
            engine=settings.engine,
            native_path=settings.native_path,
            threads=settings.threads,
            sub_batch=settings.sub_batch,
            max_candidates=settings.max_candidates,
        )
        self.version, self.engine = Version(ranker, store, others), ranker.engine
        ranker.warm_up()
        self.threads = ThreadPoolExecutor(self.engine.concurrency, "coldrank-score")

    def score(self, query: Query) -> Scored:
        if query.items is not None:
            query = replace(query, items=self.engine.prepare_items(query.items))
        return shortlist(query, self.engine.score(query))

    def rank_all(self, request: ScoreRequest, position: int, deadline: float) -> Ranking:
        """With every write up to `position`, unless the state is out of reach: scoring goes on in an outage."""
        if time.perf_counter() > deadline:
            raise OverloadError("the deadline passed before scoring could start")
        if self.version.live and self.version.live.features.position < position:
            with suppress(StateError):
                self.version.latest()
        return self.version.rank(request, deadline)


class Scorer:
    """It scores with the version that a call names, and never with another.

    Only a scorer of a sharded catalog follows the live state, which it needs in order to rank all its items by itself.
    """

    def __init__(self, settings: ClusterSettings, shard: Shard) -> None:
        self._settings, self._shard = settings, shard
        log_as_json()
        self._store = open_store(settings.state) if settings.state is not None and shard.count > 1 else None
        self._loaded: dict[str, _Loaded] = {}
        self._loading: dict[str, asyncio.Task[_Loaded]] = {}
        self._leases: dict[tuple[str, str], float] = {}  # by version and holder: when it ends
        if path := _current(settings.bundle):  # so that a replacement is warm before it is sent anything
            with suppress(StoreError):  # a front will say why, or ask for another version
                bundle = private_bundle(path, shard=shard)
                self._loaded[bundle.version] = _Loaded(bundle, settings, self._store)
                self._leases[bundle.version, _ANYONE] = time.monotonic() + LEASE_SECONDS
        if self._store:
            threading.Thread(target=self._follow_state, daemon=True).start()

    def check_health(self) -> None:
        """Serve replaces a replica whose GPU has failed for good."""
        driver.check()

    async def prepare(self, model: Model, holder: str) -> tuple[str, str, str | None]:
        """Have a version ready. Returns the engine, the device and the native path in use."""
        self._leases[model.version, holder] = time.monotonic() + LEASE_SECONDS
        engine = (await self._load_once(model)).engine
        return engine.name, engine.device, engine.native_path

    async def lease(self, model: Model, holder: str, seconds: float) -> None:
        """Keep a version for so much longer, and drop those that no front holds any more."""
        now = time.monotonic()
        self._leases.pop((model.version, _ANYONE), None)
        self._leases[model.version, holder] = now + seconds
        self._leases = {lease: end for lease, end in self._leases.items() if end > now}
        if (held := {version for version, _ in self._leases}) and self._loaded.keys() - held:
            self._loaded = {version: loaded for version, loaded in self._loaded.items() if version in held}
            gc.collect()  # the traceback of a refused request holds its version in a cycle
        if seconds:  # a replacement begins with only the main version of a split
            with suppress(ColdrankError):
                await self._load_once(model)

    async def score(self, model: Model, query: Query) -> Scored:
        return await self._run(model, lambda loaded: loaded.score(query))

    async def rank_all(
        self, model: Model, request: ScoreRequest, progress: Progress | None, seconds: float
    ) -> Ranking | ColdrankError:
        """The best of this shard's items. A refusal is returned, or Serve would log the values that it quotes."""
        deadline, (store, position) = time.perf_counter() + seconds, progress or (None, 0)
        if store != (self._store and self._store.id):
            raise StoreError("a shard has another --state than the front; across machines, it must be a redis:// URL")
        try:
            return await self._run(model, lambda loaded: loaded.rank_all(request, position, deadline))
        except ColdrankError as error:
            return error

    async def _run(self, model: Model, work: Callable[[_Loaded], Result]) -> Result:
        if (loaded := self._loaded.get(model.version)) is None:
            self._leases[model.version, _ANYONE] = time.monotonic() + LEASE_SECONDS
            try:
                loaded = await self._load_once(model)
            except (
                StoreError,
                S3OutageError,
            ) as error:  # such as a version that was pruned while a front still serves it
                raise OverloadError(f"a scorer cannot load model {model.version}: {error}") from error
        return await asyncio.get_running_loop().run_in_executor(loaded.threads, work, loaded)

    async def _load_once(self, model: Model) -> _Loaded:
        if model.version in self._loaded:
            return self._loaded[model.version]
        if model.version not in self._loading:
            self._loading[model.version] = asyncio.create_task(self._add(model))
        return await asyncio.shield(self._loading[model.version])  # the load outlives a request that gives up

    async def _add(self, model: Model) -> _Loaded:
        try:
            loaded = await asyncio.to_thread(self._load, model)
        finally:
            del self._loading[model.version]
        self._loaded = self._loaded | {model.version: loaded}
        return loaded

    def _load(self, model: Model) -> _Loaded:
        location = self._settings.bundle  # a front names its own download of a version in S3, which is on its node
        path = ModelRegistry(location).folder(int(model.path.name)) if is_s3(location) else model.path
        with paced(bool(self._loaded)) as pause:
            bundle = private_bundle(path, pause, model.version, self._shard)
            if bundle.version != model.version:
                raise StoreError(
                    f"{model.path} holds model {bundle.version} on a scorer's node; it must be the same on all"
                )
            return _Loaded(bundle, self._settings, self._store, [each.version for each in list(self._loaded.values())])

    def _follow_state(self) -> None:
        failing = False
        while True:
            time.sleep(_STATE_SECONDS)
            try:
                self._catch_up()
                failing = False
            except Exception as error:
                if not failing:
                    log.error(
                        "A shard cannot follow the state: %s", error, exc_info=not isinstance(error, ColdrankError)
                    )
                failing = True

    def _catch_up(self) -> None:
        for loaded in self._loaded.values():
            loaded.version.latest()


def _current(path: Path) -> Path | None:
    """What a front would begin with, or None while the learner has yet to publish."""
    if ModelRegistry.is_at(path):
        registry = ModelRegistry(path)
        return next(map(registry.folder, registry.preferred()), None)
    return None if ModelRegistry.is_free(path) else path
