"""The FastAPI application."""

import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from coldrank.bundle.bundle import Bundle
from coldrank.errors import ColdrankError
from coldrank.http.docs import docs_routes
from coldrank.http.logs import RequestLog
from coldrank.http.metrics import Metrics
from coldrank.http.schema import ModelInfo, Problem, own_paths
from coldrank.http.scoring import ScoreEndpoint
from coldrank.http.settings import Settings
from coldrank.http.wire import refusal, require_token
from coldrank.http.writes import Writes
from coldrank.serving import Serving

log = logging.getLogger("coldrank")
_STATE_SECONDS, _MODELS_SECONDS, _SKEW_SECONDS = 0.02, 0.25, 1.0  # between looks


class Service(FastAPI):
    """The model is already warm, so the service is ready as soon as it answers at all."""

    def __init__(self, serving: Serving, settings: Settings) -> None:
        self._serving, self._guarded = serving, bool(settings.score_token)
        self._metrics = metrics = Metrics(serving)
        self._score, self._writes = ScoreEndpoint(serving, settings, metrics), Writes(serving, settings, metrics)
        self._documents: dict[str, dict[str, Any]] = {}
        self._log = RequestLog(settings.access_log)
        super().__init__(
            title="coldrank", version=version("coldrank"), docs_url=None, redoc_url=None, lifespan=self._lifespan
        )
        self.router.redirect_slashes = False
        self.router.routes += [Route("/score", self._score, methods=["POST"]), *self._writes.routes(), *docs_routes()]

        @self.exception_handler(ColdrankError)
        async def refuse(request: Request, error: ColdrankError) -> Response:
            request.scope["error"] = error
            return refusal(error)

        @self.get("/healthz", summary="The process is alive")
        async def healthz() -> dict[str, str]:
            return {"status": "ok"}

        @self.get("/readyz", summary="The model is loaded and warm")
        async def readyz() -> dict[str, str]:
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
            return ModelInfo.of(serving.version.ranker)

        @self.get("/metrics", summary="Prometheus metrics", response_class=Response)
        def exposition() -> Response:
            return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        hot = scope["path"] == "/score" and scope["method"] == "POST"
        await self._log.around(self._score if hot else super().__call__, scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        """It is made once per model version, since its examples come from a sample that is slow to read."""
        bundle = self._serving.version.ranker.bundle
        if bundle.version not in self._documents:
            self._documents = {bundle.version: self._document(bundle)}
        return self._documents[bundle.version]

    def _document(self, bundle: Bundle) -> dict[str, Any]:
        document = super().openapi()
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
            chores.append((lambda: serving.version.latest(), _STATE_SECONDS))
        if serving.follows_models:
            chores.append((serving.follow_models, _MODELS_SECONDS))
        threads = [threading.Thread(target=_repeat, args=(*chore, stop), daemon=True) for chore in chores]
        for thread in threads:
            thread.start()
        yield
        stop.set()
        self._score.scheduler.close()
        self._writes.scheduler.close()
        for thread in threads:
            thread.join()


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
