"""The replica that takes requests: the ordinary server, with the scorers as its engine."""

import asyncio
import time
from functools import partial
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Receive, Scope, Send

from coldrank.cluster.engine import LOAD_SECONDS, SplitEngine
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
    """It alone follows the MODELS folder and the live state, so a request reads one snapshot, as in one process."""

    def __init__(self, settings: ClusterSettings, scorers: DeploymentHandle[Any]) -> None:
        self._settings, self._scorers = settings, scorers
        log_as_json()

    async def __serve_build_asgi_app__(self) -> Service:
        return await asyncio.to_thread(self._service)  # a handle refuses to block on an event loop

    def _service(self) -> Service:
        settings = self._settings
        store = None if settings.state is None else open_store(settings.state)
        return _Proxied(Serving(settings.bundle, self._warm_ranker, store), settings)

    def _warm_ranker(self, path: Path) -> Ranker:
        engine = partial(SplitEngine, self._scorers, self._settings)
        ranker = Ranker(path, engine=engine, max_candidates=self._settings.max_candidates)
        ranker.warm_up(time.perf_counter() + LOAD_SECONDS)
        return ranker
