"""Starting uvicorn."""

import gc
import logging.config
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE

from coldrank.bundle.private import Hold, private_bundle
from coldrank.engines.base import described, usable_cores
from coldrank.errors import ColdrankError, StateError
from coldrank.http.address import listen, url
from coldrank.http.draining import DrainingServer, exit_on_signals
from coldrank.http.logs import LOGGING
from coldrank.http.protocol import Protocol
from coldrank.http.settings import Settings
from coldrank.http.workers import supervise
from coldrank.live.opening import open_store
from coldrank.live.pacing import paced
from coldrank.ranker import Ranker
from coldrank.serving import Served, Serving

log = logging.getLogger("coldrank")
_RESTART_SECONDS = 2
_RECORD = "served.json"


class _Loader:
    """Loads and warms a model. Every load after the first happens beside requests, and so is paced."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._is_serving = settings, False

    def __call__(self, bundle: Path) -> Ranker:
        settings = self._settings
        with paced(self._is_serving) as pause:
            ranker = Ranker(
                private_bundle(bundle, pause),
                device=settings.device,
                engine=settings.engine,
                native_path=settings.native_path,
                threads=settings.threads or max(usable_cores() // settings.workers, 1),
                sub_batch=settings.sub_batch,
                max_candidates=settings.max_candidates,
            )
            pause()
            ranker.warm_up()
            pause()
        self._is_serving = True
        return ranker


def _serving(settings: Settings, meeting: Path | None = None) -> Serving:
    store = None if settings.state is None else open_store(settings.state)
    return Serving(settings.bundle, _Loader(settings), store, meeting and meeting / _RECORD)


class _Factory:
    """Makes the application, in this process or in a worker that is handed a copy of it."""

    def __init__(self, settings: Settings, serving: Serving | None, meeting: Path | None) -> None:
        self._settings, self._serving, self._meeting = settings, serving, meeting

    def __call__(self) -> Any:
        from coldrank.http.app import Service  # prometheus_client reads its folder from the environment on import

        try:
            serving = self._serving or _serving(self._settings, self._meeting)
            if self._meeting:
                serving.join(self._meeting)
            service = Service(serving, self._settings)
        except StateError as error:  # a startup failure would also stop the workers that are scoring
            log.error("A worker cannot start yet: %s", error)
            time.sleep(_RESTART_SECONDS)
            sys.exit(1)
        except ColdrankError as error:
            log.error("error: %s", error)
            sys.exit(STARTUP_FAILURE)
        if self._serving is None:
            threading.Thread(target=_stop_with_parent, daemon=True).start()
        if self._settings.state:
            sys.setswitchinterval(0.0005)  # how long a write's Python can keep a request from running
        gc.freeze()  # a full collection would otherwise walk every module, in the middle of a request
        return service


def _stop_with_parent() -> None:
    """Or the workers of a killed server would keep its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)


def _config(settings: Settings, serving: Serving | None = None, meeting: Path | None = None) -> uvicorn.Config:
    return uvicorn.Config(
        _Factory(settings, serving, meeting),
        factory=True,
        workers=settings.workers,
        log_config=LOGGING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        http=partial(Protocol, seconds=settings.client_timeout_s),  # type: ignore[arg-type]
        ws="none",
        timeout_lame_duck=settings.drain_s,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=20,
    )


def serve(settings: Settings) -> None:
    """Load and warm the model here first, so that a bad bundle or device stops the command before any worker starts."""
    logging.config.dictConfig(LOGGING)
    serving = _serving(settings)
    version, device = attrgetter("version", "engine.device")(serving.version.ranker)
    running = described(serving.version.ranker.engine)
    if (settings.state is None) == bool(settings.token):
        log.warning("Writes are off: they need both --state and COLDRANK_TOKEN")
    settings = settings.model_copy(update={"device": device})
    with listen(settings.host, settings.port) as listener:
        address = url(*listener.getsockname()[:2])
        log.info("Serving model %s at %s, %s", version, address, running)
        exit_on_signals()
        if settings.workers == 1:
            DrainingServer(_config(settings, serving)).run([listener])
            return
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # mapped files on a full disk kill a worker
        with tempfile.TemporaryDirectory(prefix="coldrank-workers-", dir=memory) as shared:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared
            serving.served.write(record := Path(shared, _RECORD))
            keep_copy = _CopyKeeper(record)
            del serving
            supervise(_config(settings, meeting=Path(shared)), listener, keep_copy)


class _CopyKeeper:
    """Holds the private copy that the workers serve, so that it outlasts them all. Each call brings it up to date."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._hold: Hold | None = None
        self()

    def __call__(self) -> None:
        with suppress(OSError):  # a new worker then loads from the source
            files = Served.read(self._record).files
            if sys.platform != "win32" and (self._hold is None or self._hold.path != files):
                self._hold = Hold(files)
