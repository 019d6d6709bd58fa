"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from coldrank.http.metrics import Metrics
from coldrank.http.schema import ModelInfo, score_operation
from coldrank.http.scoring import ScoreEndpoint
from coldrank.http.settings import Settings
from coldrank.ranker import Ranker


class Service(FastAPI):
    """`ranker` is already warm, so the service is ready as soon as it answers at all."""

    def __init__(self, ranker: Ranker, settings: Settings) -> None:
        metrics = Metrics()
        self._ranker, self._score = ranker, ScoreEndpoint(ranker, settings, metrics)
        super().__init__(title="coldrank", version=version("coldrank"), redoc_url=None, lifespan=self._lifespan)
        self.router.routes.append(Route("/score", self._score, methods=["POST"]))

        @self.get("/healthz", summary="The process is alive")
        async def healthz() -> dict[str, str]:
            return {"status": "ok"}

        @self.get("/readyz", summary="The model is loaded and warm")
        async def readyz() -> dict[str, str]:
            return {"status": "ready", "model": ranker.version}

        @self.get("/model", summary="What is being served")
        async def model() -> ModelInfo:
            return ModelInfo.of(ranker, settings.engine)

        @self.get("/metrics", summary="Prometheus metrics", response_class=Response)
        def exposition() -> Response:
            return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hot = scope.get("path") == "/score" and scope.get("method") == "POST"
        await (self._score if hot else super().__call__)(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        if "/score" not in document["paths"]:
            document["paths"] = {"/score": {"post": score_operation(self._ranker.bundle)}, **document["paths"]}
        return document

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        yield
        self._score.scheduler.close()
        self._ranker.close()
