"""The replica that runs the network. It holds model versions, and no live state."""

import asyncio
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.private import private_bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.cluster.parts import shortlist
from coldrank.cluster.settings import ClusterSettings
from coldrank.engines.base import Query, Scored
from coldrank.errors import OverloadError, StoreError
from coldrank.live.pacing import paced
from coldrank.ranker import Ranker


class _Model:
    """One warm version. Its engine closes once the last part has let go of it."""

    def __init__(self, bundle: Bundle, settings: ClusterSettings) -> None:
        ranker = Ranker(
            bundle,
            device=settings.device,
            engine=settings.engine,
            native_path=settings.native_path,
            threads=settings.threads,
            sub_batch=settings.sub_batch,
        )
        weakref.finalize(self, ranker.close)
        ranker.warm_up()
        self.engine = ranker.engine
        self.threads = ThreadPoolExecutor(self.engine.concurrency, "coldrank-score")

    def score(self, query: Query) -> Scored:
        if query.items is not None:
            query = replace(query, items=self.engine.prepare_items(query.items))
        return shortlist(query, self.engine.score(query))


class Scorer:
    """It scores with the version that a part names, and never with another."""

    def __init__(self, settings: ClusterSettings) -> None:
        self._settings = settings
        self._models: OrderedDict[str, _Model] = OrderedDict()  # the last used is last
        self._loading: dict[str, asyncio.Task[_Model]] = {}
        if bundle := _current(settings.bundle):  # so that a replacement is warm before it is sent anything
            self._models[bundle.version] = _Model(bundle, settings)

    async def prepare(self, version: str, path: Path) -> tuple[str, str, str | None]:
        """Have a version ready. Returns the engine, the device and the native path in use."""
        engine = (await self._model(version, path)).engine
        return engine.name, engine.device, engine.native_path

    async def score(self, version: str, path: Path, query: Query) -> Scored:
        try:
            model = await self._model(version, path)
        except StoreError as error:  # such as a version that was pruned while a front still serves it
            raise OverloadError(f"a scorer cannot load model {version}: {error}") from error
        return await asyncio.get_running_loop().run_in_executor(model.threads, model.score, query)

    async def _model(self, version: str, path: Path) -> _Model:
        if version in self._models:
            self._models.move_to_end(version)
            return self._models[version]
        if version not in self._loading:
            self._loading[version] = asyncio.create_task(self._add(version, path))
        return await asyncio.shield(self._loading[version])  # the load outlives a request that gives up

    async def _add(self, version: str, path: Path) -> _Model:
        try:
            self._models[version] = model = await asyncio.to_thread(self._load, version, path)
        finally:
            del self._loading[version]
        while len(self._models) > self._settings.workers + 1:  # each front's, and the next
            self._models.popitem(last=False)
        return model

    def _load(self, version: str, path: Path) -> _Model:
        with paced(bool(self._models)) as pause:
            bundle = private_bundle(path, pause, version)
            if bundle.version != version:
                raise StoreError(f"{path} holds model {bundle.version} on a scorer's node; it must be the same on all")
            return _Model(bundle, self._settings)


def _current(path: Path) -> Bundle | None:
    """What a front would begin with, or None while the learner has yet to publish."""
    if ModelRegistry.is_at(path):
        found = ModelRegistry(path).current()
        return found and private_bundle(found[1].folder.path)
    return None if ModelRegistry.is_free(path) else private_bundle(path)
