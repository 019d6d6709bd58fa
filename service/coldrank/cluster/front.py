"""The replica that takes requests: the ordinary server, with the scorers as its engine."""

import asyncio
import time
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Receive, Scope, Send

from coldrank.bundle.private import private_bundle
from coldrank.bundle.shard import WITHOUT_TERMS
from coldrank.cluster.ranker import FrontRanker
from coldrank.cluster.scorers import LOAD_SECONDS, Scorers
from coldrank.cluster.settings import ClusterSettings
from coldrank.http.app import Service
from coldrank.http.logs import log_as_json
from coldrank.live.opening import open_store
from coldrank.ranker import Ranker
from coldrank.serving import Serving


class _Proxied(Service):
    """Serve's proxy sends the request's id back by itself, and a reply would have it twice."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def unstamped(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [each for each in message["headers"] if each[0] != b"x-request-id"]
            await send(message)

        await super().__call__(scope, receive, unstamped)


class Front:
    """It alone chooses among the MODELS folder's versions. It holds their tables, and none of their item terms."""

    def __init__(self, settings: ClusterSettings, *shards: DeploymentHandle[Any]) -> None:
        self._settings, self._shards = settings, shards
        log_as_json()
        self._store = None if settings.state is None else open_store(settings.state)

    async def __serve_build_asgi_app__(self) -> Service:
        return await asyncio.to_thread(self._service)  # a handle refuses to block on an event loop

    def _service(self) -> Service:
        return _Proxied(Serving(self._settings.bundle, self._warm_ranker, self._store), self._settings)

    def _warm_ranker(self, path: Path) -> Ranker:
        bundle = private_bundle(path, shard=WITHOUT_TERMS)
        ranker = FrontRanker(bundle, Scorers(self._shards, bundle.version, path), self._settings, self._store)
        ranker.warm_up(time.perf_counter() + LOAD_SECONDS)
        return ranker
