"""The FastAPI application."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from coldrank.bundle.bundle import Bundle
from coldrank.engines import driver
from coldrank.errors import ColdrankError, StateError
from coldrank.http.docs import docs_routes
from coldrank.http.logs import RequestLog
from coldrank.http.memory import Claim, RequestMemory
from coldrank.http.metrics import Metrics
from coldrank.http.schema import ModelInfo, Problem, own_paths
from coldrank.http.scoring import ScoreEndpoint
from coldrank.http.settings import Settings
from coldrank.http.throttle import Throttle
from coldrank.http.wire import has_token, refusal, require_token, to_json
from coldrank.http.writes import Writes
from coldrank.serving import Serving

log = logging.getLogger("coldrank")
_STATE_SECONDS, _SKEW_SECONDS, _COMPARISON_SECONDS = 0.02, 1.0, 1.0  # between looks
_STOP_SECONDS = 10  # for a chore to end, such as one that waits for S3
_HEALTH_CHECKS = ("/healthz", "/readyz")
_SCORING_LATELY = 1.0  # seconds after a request to /score for which the other routes give way


class Service(FastAPI):
    """The model is already warm, so the service is ready as soon as it answers at all."""

    def __init__(self, serving: Serving, settings: Settings) -> None:
        self._serving, self._guarded = serving, bool(settings.score_token)
        self._metrics = metrics = Metrics(serving)
        self._score, self._writes = ScoreEndpoint(serving, settings, metrics), Writes(serving, settings, metrics)
        self._document, self._documenting = ("", b""), asyncio.Lock()  # a model's version, and its /openapi.json
        self._memory, self._write_token, self._scored_at = RequestMemory(settings), settings.token, 0.0
        self._health_checks = partial(Throttle(self._is_scoring, longest_rest=0.002).run, super().__call__)
        self._other_routes = partial(Throttle(self._is_scoring, longest_rest=0.25).run, super().__call__)
        self._log = RequestLog(settings.access_log)
        super().__init__(title="coldrank", version=version("coldrank"), openapi_url=None, lifespan=self._lifespan)
        self.router.redirect_slashes = False
        self.router.routes += [Route("/score", self._score, methods=["POST"]), *self._writes.routes(), *docs_routes()]
        self.router.routes.append(Route("/openapi.json", self._openapi_json))

        @self.exception_handler(ColdrankError)
        async def refuse(request: Request, error: ColdrankError) -> Response:
            request.scope["error"] = error
            return refusal(error)

        @self.get("/healthz", summary="The process is alive")
        async def healthz() -> dict[str, str]:
            return {"status": "ok"}

        @self.get("/readyz", summary="The model is loaded and warm")
        async def readyz() -> dict[str, str]:
            if serving.version.ranker.engine.device == "cuda":
                driver.raise_if_lost()
            return {"status": "ready", "model": serving.version.ranker.version}

        @self.get(
            "/model",
            summary="What is being served",
            responses={401: {"description": "The token is missing or wrong", "model": Problem}},
            openapi_extra={"security": [{"scoring": []}]} if self._guarded else None,
        )
        async def model(request: Request) -> ModelInfo:
            if self._guarded:
                require_token(request.scope, settings.score_token, "COLDRANK_SCORE_TOKEN")
            served = serving.version
            return ModelInfo.of(served.ranker, served.live)

        @self.get("/metrics", summary="Prometheus metrics", response_class=Response)
        def exposition() -> Response:
            return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        scope["claim"] = claim = Claim(self._memory)
        try:
            await self._log.around(self._way_in(scope), scope, receive, send)
        finally:
            scope.pop("error", None)  # its traceback holds the request's objects
            claim.release()

    def _way_in(self, scope: Scope) -> ASGIApp:
        """Scoring goes first. Writes have a queue of their own, and every other request takes turns."""
        path, method = scope["path"], scope["method"]
        if path == "/score" and method == "POST":
            self._scored_at = time.monotonic()
            return self._score
        if path in _HEALTH_CHECKS:
            return self._health_checks
        is_write = method in ("PUT", "DELETE", "POST") and self._write_token and has_token(scope, self._write_token)
        return super().__call__ if is_write else self._other_routes

    def _is_scoring(self) -> bool:
        return time.monotonic() < self._scored_at + _SCORING_LATELY

    async def _openapi_json(self, _: Request) -> Response:
        """It is made once per model version, and on a thread, since the sample for its examples is slow to read."""
        async with self._documenting:
            bundle = self._serving.version.ranker.bundle
            if self._document[0] != bundle.version:
                self._document = bundle.version, to_json(await asyncio.to_thread(self._describe, bundle))
            return Response(self._document[1], media_type="application/json")

    def _describe(self, bundle: Bundle) -> dict[str, Any]:
        document = self.openapi()
        tokens = {"scoring": "COLDRANK_SCORE_TOKEN", "writing": "COLDRANK_TOKEN"}
        schemes = {name: {"type": "http", "scheme": "bearer", "description": text} for name, text in tokens.items()}
        return document | {
            "paths": own_paths(bundle, self._guarded) | document["paths"],
            "components": document["components"] | {"securitySchemes": schemes},
        }

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        serving, stop = self._serving, threading.Event()
        chores: list[tuple[Callable[[], object], float]] = [(self._metrics.skew.sample, _SKEW_SECONDS)]
        if serving.store:
            chores.append((serving.poll_state, _STATE_SECONDS))
        if serving.follows_models:
            chores.append((serving.follow_models, serving.poll_seconds))
            chores.append((self._metrics.comparison.sync, _COMPARISON_SECONDS))
        threads = [threading.Thread(target=_repeat, args=(*chore, stop), daemon=True) for chore in chores]
        for thread in threads:
            thread.start()
        yield
        stop.set()
        self._score.scheduler.close()
        self._writes.scheduler.close()
        for thread in threads:
            thread.join(_STOP_SECONDS)
        with suppress(StateError):
            self._metrics.comparison.flush()


def _repeat(chore: Callable[[], object], seconds: float, stop: threading.Event) -> None:
    """A failure is logged when it begins, and never ends the thread."""
    failing = False
    while not stop.wait(seconds):
        try:
            chore()
            failing = False
        except (ColdrankError, OSError) as error:
            if not failing:
                log.error("%s", error)
            failing = True
        except Exception:
            if not failing:
                log.exception("unexpected failure")
            failing = True
