"""Starting uvicorn."""

import gc
import logging
import os
import signal
import socket
import sys
import tempfile
from typing import Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from coldrank.engines.base import usable_cores
from coldrank.errors import ColdrankError
from coldrank.http.settings import Settings
from coldrank.ranker import Ranker

log = logging.getLogger("coldrank")
_LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"coldrank": {"level": "INFO"}},
}


def _warm_ranker(settings: Settings) -> Ranker:
    ranker = Ranker(
        settings.bundle,
        device=settings.device,
        engine=settings.engine,
        threads=settings.threads or max(usable_cores() // settings.workers, 1),
        sub_batch=settings.sub_batch,
        max_candidates=settings.max_candidates,
    )
    ranker.warm_up()
    return ranker


class _Factory:
    """Makes the application, in this process or in a worker that is handed a copy of it."""

    def __init__(self, settings: Settings, ranker: Ranker | None) -> None:
        self._settings, self._ranker = settings, ranker

    def __call__(self) -> Any:
        from coldrank.http.app import Service  # prometheus_client reads its folder from the environment on import

        try:
            service = Service(self._ranker or _warm_ranker(self._settings), self._settings)
        except ColdrankError as error:
            log.error("error: %s", error)
            sys.exit(STARTUP_FAILURE)
        gc.freeze()  # a full collection would otherwise walk every module, in the middle of a request
        return service


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise ColdrankError(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.set_inheritable(True)
    return listener


def _config(settings: Settings, ranker: Ranker | None) -> uvicorn.Config:
    return uvicorn.Config(
        _Factory(settings, ranker),
        factory=True,
        workers=settings.workers,
        log_config=_LOGGING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=20,
        timeout_worker_healthcheck=120,
    )


def serve(settings: Settings) -> None:
    """Load and warm the model here first, so that a bad bundle or device stops the command before any worker starts."""
    ranker = _warm_ranker(settings)
    device, note = ranker.engine.device, ranker.engine.note
    config = _config(settings.model_copy(update={"device": device}), ranker if settings.workers == 1 else None)
    with _listen(settings) as listener:
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("Serving model %s at %s, device %s%s", ranker.version, address, device, f" ({note})" if note else "")
        if settings.workers == 1:
            for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has drained
                signal.signal(stop, lambda *_: sys.exit(0))
            uvicorn.Server(config).run([listener])
            return
        ranker.close()
        del ranker
        with tempfile.TemporaryDirectory(prefix="coldrank-metrics-") as metrics:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
            supervisor = Multiprocess(config, sockets=[listener])
            supervisor.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        raise ColdrankError("a worker failed to start")
