"""Too much work, slow clients, signals, dead workers and a full disk."""

import asyncio
import json
import resource
import socket
import sys
import threading
import time
from contextlib import closing, suppress

import httpx
import psutil
import pytest

from coldrank.errors import OverloadError
from coldrank.http.scheduler import Scheduler
from live_support import event, eventually, writable
from support import serving

REQUEST = {"items": [1, 2], "timeout_ms": 1e5}
FAR = float("inf")


def with_scheduler(scenario, max_queue):
    """`scenario(scheduler, block)`, where `block()` occupies the one thread and returns what frees it."""

    async def main():
        gate = threading.Event()

        async def block():
            task = asyncio.create_task(scheduler.run(gate.wait, 1, FAR))
            await asyncio.sleep(0)
            return lambda: gate.set() or task

        with closing(Scheduler(1, max_queue)) as scheduler:
            try:
                await scenario(scheduler, block)
            finally:
                gate.set()

    asyncio.run(main())


def test_the_queue_is_bounded_and_recovers():
    async def scenario(scheduler, block):
        free = await block()
        queued = [asyncio.create_task(scheduler.run(lambda at=at: at, 1, FAR)) for at in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(OverloadError, match="full"):
            await scheduler.run(list, 1, FAR)
        assert await asyncio.gather(free(), *queued) == [True, 0, 1]
        assert await scheduler.run(list, 1, FAR) == []

    with_scheduler(scenario, 2)


def test_work_that_cannot_make_it_is_refused_without_waiting():
    async def scenario(scheduler, block):
        await scheduler.run(lambda: time.sleep(0.01), 1, FAR)
        free = await block()
        with pytest.raises(OverloadError, match="too long"):
            await scheduler.run(list, 10**9, time.perf_counter() + 1000)
        await free()
        assert await scheduler.run(list, 10**9, time.perf_counter() + 1000) == []  # an idle thread takes anything

    with_scheduler(scenario, 9)


def test_late_failed_and_abandoned_work_frees_its_place():
    async def scenario(scheduler, block):
        ran = []
        with pytest.raises(OverloadError, match="deadline passed"):
            await scheduler.run(lambda: ran.append(1), 1, time.perf_counter() - 1)
        with pytest.raises(ZeroDivisionError):
            await scheduler.run(lambda: 1 / 0, 1, FAR)
        (await block())().cancel()
        while True:
            with suppress(OverloadError):
                assert await scheduler.run(lambda: ran, 1, FAR) == []
                break
            await asyncio.sleep(0.01)

    with_scheduler(scenario, 0)


@pytest.fixture(scope="module")
def server(bundle_path, tmp_path_factory):
    options = ("--client-timeout-s", 2, "--threads", 1, "--max-queue", 1, "--max-body-mb", 1)
    with writable(bundle_path, tmp_path_factory.mktemp("state"), *options) as client:
        yield client


def connect(client, data):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=120)
    connection.sendall(data)
    return connection


def post(document, close=True):
    body = json.dumps(document).encode()
    return b"POST /score HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b" % (
        b"Connection: close\r\n" * close,
        len(body),
        body,
    )


def to_the_end(connection):
    data = b""
    with connection, suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            data += piece
    return data


def served(client):
    return eventually(lambda: client.post("/score", json=REQUEST).status_code == 200)


def test_a_burst_gets_answers_or_503s_and_health_checks_answer(server):
    request = post({"items": [{"item_id": "new"}] * 3000, "top_k": 1, "timeout_ms": 1e5})
    connections = [connect(server, request[:-1]) for _ in range(20)]
    for connection in connections:
        connection.sendall(request[-1:])
    assert server.get("/healthz").status_code == 200
    replies = list(map(to_the_end, connections))
    assert {reply[9:12] for reply in replies} - {b"408"} == {b"200", b"503"}
    assert all(b"retry-after: 1" in reply for reply in replies if reply[9:12] == b"503")
    assert server.post("/score", json=REQUEST).status_code == 200


def test_slow_and_vanished_clients_hold_nothing_up(server):
    headers, body = connect(server, post(REQUEST)[:30]), connect(server, post(REQUEST)[:-3])
    for data in (post(REQUEST)[:-3], post(REQUEST)):
        connect(server, data).close()
    assert served(server)
    assert (to_the_end(headers), to_the_end(body)[9:12]) == (b"", b"408")
    assert "unexpected" not in server.log()


def test_headers_that_trickle_in_are_cut_off(server):
    def cut_off():
        try:
            connection.sendall(b"x")
        except OSError:
            return True

    with connect(server, b"GET /healthz HTTP/1.1\r\nName: ") as connection:
        assert eventually(cut_off, 120)


def test_a_client_that_never_reads_is_cut_off(server):
    def is_open():
        return any(
            each.raddr and each.raddr.port == port for each in psutil.Process(server.process.pid).net_connections()
        )

    with connect(server, b"GET /openapi.json HTTP/1.1\r\n\r\n") as connection:
        port = connection.getsockname()[1]
        assert connection.recv(1)
        with suppress(ConnectionError):
            connection.sendall(post({"items": ["x" * 4000] * 250, "timeout_ms": 1e5}, close=False) * 30)
        assert eventually(lambda: not is_open(), 60)


def test_limits_on_headers_and_on_a_writes_body(server):
    assert to_the_end(connect(server, b"GET /healthz HTTP/1.1\r\nName: " + b"x" * 70_000 + b"\r\n\r\n"))[9:12] == b"400"
    assert server.put("/items", content=b" " * (2**20 + 1)).status_code == 413


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_fails_writes_clearly_while_scoring_goes_on(bundle_path, tmp_path):
    """A limit on the size of the process's files stands in for the end of the disk."""

    def unknown(ids):
        return client.post("/score", json=REQUEST | {"items": ids}).json()["unknown_items"]

    with writable(bundle_path, tmp_path) as client:
        client.put("/items", json={"items": [{"item_id": "kept"}]}).raise_for_status()
        limits = resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE)
        room = (tmp_path / "state.sqlite-wal").stat().st_size + 8192
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (room, limits[1]))
        items = {"items": [{"item_id": f"new {at}"} for at in range(1000)]}
        for reply in (client.put("/items", json=items), client.post("/feedback", json={"events": [event("a")]})):
            assert (reply.status_code, "nothing was stored" in reply.text) == (507, True)
        assert (unknown(["kept"]), unknown(["new 0", "new 999"])) == (0, 2)
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, limits)
        assert (client.put("/items", json=items).status_code, unknown(["new 0", "new 999"])) == (200, 0)


def refuses_connections(client):
    try:
        connect(client, b"").close()
    except ConnectionError:
        return True


def test_sigterm_drains(bundle_path):
    with serving(bundle_path, "--client-timeout-s", 100) as client:
        head, _, body = post(REQUEST).partition(b"\r\n\r\n")
        connection = connect(client, head + b"\r\nExpect: 100-continue\r\n\r\n")
        assert b" 100 " in connection.recv(1000)
        client.process.terminate()
        eventually(lambda: refuses_connections(client))
        connection.sendall(body)
        assert (to_the_end(connection)[9:12], client.process.wait(120)) == (b"200", 0)


@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_workers_end_with_their_parent(bundle_path, tmp_path):
    def workers():
        with suppress(psutil.Error):
            return {
                each for each in psutil.Process(client.process.pid).children() if "spawn_main" in str(each.cmdline())
            }
        return set()

    def knows_the_item():
        with suppress(httpx.TransportError):
            return client.post("/score", json=REQUEST | {"items": ["kept"]}).json()["unknown_items"] == 0

    with writable(bundle_path, tmp_path, "--workers", 2) as client:
        client.put("/items", json={"items": [{"item_id": "kept"}]}).raise_for_status()
        first = eventually(lambda: len(found := workers()) == 2 and found)
        for worker in first:
            worker.kill()
        assert eventually(lambda: len(workers() - first) == 2)
        assert eventually(knows_the_item)
        client.process.kill()
        assert eventually(lambda: refuses_connections(client))
