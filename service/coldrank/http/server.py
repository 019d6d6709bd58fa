"""Starting uvicorn."""

import logging.config
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn

from coldrank import garbage
from coldrank.bundle.private import Hold, private_bundle
from coldrank.engines.base import described, usable_cores
from coldrank.http.address import listen, url
from coldrank.http.draining import exit_on_signals
from coldrank.http.gpu_watch import server_for
from coldrank.http.logs import LOGGING
from coldrank.http.protocol import Protocol
from coldrank.http.settings import Settings
from coldrank.http.workers import in_a_child, supervise
from coldrank.live.opening import open_store
from coldrank.live.pacing import paced
from coldrank.ranker import Ranker
from coldrank.serving import Served, Serving

log = logging.getLogger("coldrank")
_RECORD = "served.json"


class _Loader:
    """Loads and warms a model. Every load after the first happens beside requests, and so is paced.

    It also goes to the first one's device, so that `auto` never moves a running server from its GPU to the CPU.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._is_serving = settings, False

    def __call__(self, bundle: Path) -> Ranker:
        settings = self._settings
        shares_cores = settings.workers > 1 and settings.device != "cuda"
        with paced(self._is_serving) as pause:
            ranker = Ranker(
                private_bundle(bundle, pause),
                device=settings.device,
                engine=settings.engine,
                native_path=settings.native_path,
                threads=settings.threads or (max(usable_cores() // settings.workers, 1) if shares_cores else None),
                sub_batch=settings.sub_batch,
                max_candidates=settings.max_candidates,
            )
            pause()
            ranker.warm_up()
            pause()
        self._settings, self._is_serving = settings.model_copy(update={"device": ranker.engine.device}), True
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

        serving = self._serving or _serving(self._settings, self._meeting)
        if self._meeting:
            serving.join(self._meeting)
        service = Service(serving, self._settings)
        if self._settings.state:
            sys.setswitchinterval(0.0005)  # how long a write's Python can keep a request from running
        garbage.settle()  # a full collection would otherwise walk every module, in the middle of a request
        return service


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


class _Loaded(NamedTuple):
    version: str
    device: str
    engine: str  # in words

    @classmethod
    def of(cls, serving: Serving) -> "_Loaded":
        ranker = serving.version.ranker
        return cls(ranker.version, ranker.engine.device, described(ranker.engine))


def serve(settings: Settings) -> None:
    """The model is loaded and warmed first, so that a bad bundle or device stops the command before the port opens."""
    logging.config.dictConfig(LOGGING)
    if settings.workers == 1:
        serving = _serving(settings)
        loaded = _Loaded.of(serving)
        exit_on_signals()
        with _listening(settings, loaded) as listener:
            server_for(loaded.device)(_config(settings, serving)).run([listener])
        return
    exit_on_signals()
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # mapped files on a full disk kill a worker
    with tempfile.TemporaryDirectory(prefix="coldrank-workers-", dir=memory) as shared:
        record = Path(shared, _RECORD)
        with in_a_child(partial(_trial, settings, record)) as loaded:
            keep_copy = _CopyKeeper(record)
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared
        config = _config(settings.model_copy(update={"device": loaded.device}), meeting=Path(shared))
        with _listening(settings, loaded) as listener:
            supervise(server_for(loaded.device), config, listener, keep_copy)


@contextmanager
def _trial(settings: Settings, record: Path) -> Iterator[_Loaded]:
    """The first load of a server with workers. It is for a process that then ends, since only the end of a process
    frees its CUDA context, which takes hundreds of MiB of the GPU."""
    logging.config.dictConfig(LOGGING)
    serving = _serving(settings)
    serving.served.write(record)
    yield _Loaded.of(serving)


def _listening(settings: Settings, loaded: _Loaded) -> socket.socket:
    if (settings.state is None) == bool(settings.token):
        log.warning("Writes are off: they need both --state and COLDRANK_TOKEN")
    listener = listen(settings.host, settings.port)
    log.info("Serving model %s at %s, %s", loaded.version, url(*listener.getsockname()[:2]), loaded.engine)
    return listener


class _CopyKeeper:
    """Holds the private copies that the workers serve, so that they outlast the workers. Each call updates them."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._holds: dict[Path, Hold] = {}
        self()

    def __call__(self) -> None:
        with suppress(OSError):  # a new worker then loads from the source
            copies = Served.read(self._record).files.values()
            if sys.platform != "win32":
                self._holds = {copy: self._holds.get(copy) or Hold(copy) for copy in copies}
