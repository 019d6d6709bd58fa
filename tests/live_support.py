"""What the tests of live state share."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from coldrank import Ranker
from coldrank.bundle.bundle import BUNDLE
from coldrank.bundle.folder import Draft
from coldrank.live.opening import open_store
from coldrank.live.store import Batch, SeenEvent
from coldrank.live.writer import Writer
from coldrank.request import ScoreRequest
from coldrank.version import Version
from support import COLDRANK, serving

TOKEN = "write-secret-1f3a"
LATER = 1_790_000_000  # seconds; after the simulated log, and before today


class Live:
    """What one worker of `serve --state` holds, in this process."""

    def __init__(self, bundle, state, engine="auto", **options):
        self.folder, self.store = state, open_store(state)
        self.version = Version(Ranker(bundle, device="cpu", engine=engine, threads=1), self.store)
        self.writer = Writer(self.store, self.version.latest, **options)
        self.bundle = self.version.ranker.bundle

    def rank(self, items, user=1):
        self.version.latest()  # a worker polls
        return self.version.rank(ScoreRequest.of({"user": {"user_id": user}, "items": items}))

    def send(self, *rows):
        return tuple(self.writer.record(self.version.live.features.converter.feedback(list(rows))))

    def inputs(self, user=1):
        """The user's values, counters and histories, as the encoder gets them."""
        request = ScoreRequest.of({"user": {"user_id": user}, "items": [1]})
        self.version.latest()
        columns = self.version.ranker.inputs(request, self.version.live)["user"]
        return {name: [value for value in column[0].tolist() if value > -(2**63)] for name, column in columns.items()}


def event(name, click=0, user=1, item=2, at=0, **more):
    return {"event_id": name, "user_id": user, "item_id": item, "click": click, "time": LATER + at, **more}


def taste(count, prefix="e", seed=0):
    """Events that the run has not seen the like of: item "hit" is nearly always clicked, and "dud" hardly ever."""
    random = np.random.default_rng(seed)
    rows = zip(random.random(count) < 0.5, random.random(count) < 0.95, random.integers(300, size=count), strict=True)
    return [
        event(f"{prefix}{at}", int(hit == usual), int(user), "hit" if hit else "dud", at)
        for at, (hit, usual, user) in enumerate(rows)
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Restartable:
    """A server with a `start` and a `process`. As a context manager, it runs until the block ends."""

    def __enter__(self):
        return self.start()

    def kill(self, *_):
        self.process.kill()
        self.process.wait()

    __exit__ = kill

    @contextlib.contextmanager
    def killed(self):
        self.kill()
        try:
            yield
        finally:
            self.start()


class RedisServer(Restartable):
    """A real one on loopback, for the length of a `with` block. It skips the test where there is none."""

    PASSWORD = "redis-secret-7c2e"

    def __init__(self, folder, *options):
        self._redis = pytest.importorskip("redis", reason="the redis package is not installed")
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        folder.mkdir(exist_ok=True)
        self.folder, self.port, self._options = folder, free_port(), options
        self.url = f"redis://:{self.PASSWORD}@127.0.0.1:{self.port}"
        self.client = self._redis.Redis.from_url(self.url, retry=None, protocol=2)

    def start(self):
        own = ["--bind", "127.0.0.1", "--port", self.port, "--requirepass", self.PASSWORD, "--logfile", "log"]
        command = ["redis-server", *own, "--save", "", "--appendonly", "yes", "--appendfsync", "always", *self._options]
        # SIGXFSZ stays ignored, so that a limit on file size acts as a full disk.
        self.process = subprocess.Popen(list(map(str, command)), cwd=self.folder, restore_signals=False)
        eventually(self._answers)
        return self

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(self._redis.ConnectionError):
            return self.client.ping()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def write(store, rows=None, ids=(), arrived=0.0):
    with store.exclusive():
        head = store.head()
        batch = Batch(head + len(ids), len(ids), arrived, "".join(ids).encode()) if ids else None
        return store.append(rows or {}, batch, {name: SeenEvent(head + 1 + at, None) for at, name in enumerate(ids)})


@contextlib.contextmanager
def writable(bundle, state, *options, env=None):
    """A server that takes writes, and a client that has its token."""
    variables = {"COLDRANK_TOKEN": TOKEN} | (env or {})
    with serving(bundle, "--state", state, *options, env=variables) as client:
        client.headers["authorization"] = f"Bearer {TOKEN}"
        yield client


@contextlib.contextmanager
def learner_process(run, state, models, *options, **streams):
    command = [*COLDRANK, *map(str, ("learn", run, "--state", state, "-o", models, *options))]
    with subprocess.Popen(command, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(check, seconds=300):
    """The first true result. The limit only ends a test that has hung."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = [s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()]
    return sum(found) if found else None


def altered(bundle, path, change):
    """A sealed copy of a bundle, in which `change(name, text)` has rewritten the JSON files."""
    shutil.copytree(bundle, path)
    for file in path.rglob("*.json"):
        file.write_text(change(file.name, file.read_text()))
    Draft(path, BUNDLE).seal()
    return path


def log_lines(client):
    return [json.loads(line) for line in client.log().splitlines()]
