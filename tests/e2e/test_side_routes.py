"""No other route takes the time that `/score` needs."""

import asyncio
import http.client
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import httpx
import pytest

from coldrank import Ranker
from coldrank.http.app import Service
from coldrank.http.settings import Settings
from coldrank.serving import Serving
from live_support import writable

POLLERS, SCORES = 32, 200


@pytest.fixture(scope="module")
def server(bundle_path, tmp_path_factory):
    with writable(bundle_path, tmp_path_factory.mktemp("state"), "--threads", 1) as client:
        yield client


def replies(server, method, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", server.base_url.port, timeout=60)) as connection:
        while True:
            connection.request(method, path, body)
            (reply := connection.getresponse()).read()
            yield reply.status


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/openapi.json", 200),
        ("GET", "/docs", 200),
        ("GET", "/docs/swagger-ui-bundle.js", 200),
        ("GET", "/metrics", 200),
        ("GET", "/model", 200),
        ("GET", "/healthz", 200),
        ("GET", "/nowhere", 404),
        ("POST", "/feedback", 401),
    ],
)
def test_many_pollers_do_not_outnumber_one_client_that_scores(server, method, path, status):
    """If every connection had an equal share, there would be `POLLERS` polls for each score."""

    def poll():
        for each in replies(server, method, path):
            polls.append(each)
            polling.set()
            if done.is_set():
                return

    polls, polling, done = [], threading.Event(), threading.Event()
    scores = replies(server, "POST", "/score", b'{"items": [1, 2], "timeout_ms": 1e5}')
    with ThreadPoolExecutor(POLLERS) as pool:
        try:
            next(scores)
            pollers = [pool.submit(poll) for _ in range(POLLERS)]
            polling.wait(60)
            before = len(polls)
            assert {next(scores) for _ in range(SCORES)} == {200}
            meanwhile = len(polls) - before
        finally:
            done.set()
    assert [poller.result() for poller in pollers] == [None] * POLLERS
    assert status in set(polls) <= {status, 503}
    assert meanwhile < 4 * SCORES


def test_endless_pipelining_ends_the_connection(server):
    received = b""
    with socket.create_connection(("127.0.0.1", server.base_url.port), 60) as connection, suppress(ConnectionError):
        connection.sendall(
            b"GET /nowhere HTTP/1.1\r\n\r\n" * 2000 + b"GET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n"
        )
        while piece := connection.recv(1 << 16):
            received += piece
    assert received.count(b"HTTP/1.1 404") < 2000
    assert server.get("/healthz").status_code == 200


@pytest.mark.parametrize(("candidates", "on_the_loop"), [(10, True), (1001, False)])
def test_many_unknown_ids_are_not_encoded_on_the_event_loop(bundle_path, monkeypatch, candidates, on_the_loop):
    """However fast the engine is, since ids that the catalog lacks cost far more than it reckons."""
    serving, threads = Serving(bundle_path, partial(Ranker, threads=1), None), []
    monkeypatch.setattr(serving.version.ranker.engine, "seconds_per_candidate", 0.0)
    engine, prepare = serving.version.ranker.engine, serving.version.ranker.engine.prepare_items
    monkeypatch.setattr(engine, "prepare_items", lambda x: threads.append(threading.current_thread()) or prepare(x))

    async def score():
        transport = httpx.ASGITransport(Service(serving, Settings(bundle=bundle_path, timeout_ms=1e5)))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.post("/score", json={"items": list(range(10**6, 10**6 + candidates))})

    assert asyncio.run(score()).json()["unknown_items"] == candidates
    assert (threads == [threading.current_thread()]) == on_the_loop
