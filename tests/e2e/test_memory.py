"""Large, inflating and stalled bodies stay within a bound on memory, and leave other requests their turn."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import orjson
import pytest

from live_support import writable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
MIB = 2**20
SMALL = {"items": [1, 2]}


@pytest.fixture(scope="module")
def server(bundle_path, tmp_path_factory):
    options = ("--timeout-ms", 100_000, "--client-timeout-s", 100)
    with writable(bundle_path, tmp_path_factory.mktemp("state"), *options) as client:
        client.post("/score", json=SMALL).raise_for_status()
        client.idle = mib(client, "VmRSS")
        yield client


def mib(client, name):
    lines = Path(f"/proc/{client.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024


@contextmanager
def within_400_mib(server):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forget the peak so far
    yield
    __import__("time").sleep(0.5)
    assert mib(server, "VmHWM") - server.idle < 400
    assert server.post("/score", json=SMALL).status_code == 200


def filled(head, unit, tail, size=31):
    return head + unit * (size * MIB // len(unit)) + tail


def four_at_once(server, method, path, body):
    with within_400_mib(server), ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: server.request(method, path, content=body), range(4)))


USER = b'{"items": [1], "user": {"age": ['
INFLATING = {
    "empty items": ("POST", "/score", b'{"items": [', b"{},", b"{}]}", 422, "items"),
    "bids": ("POST", "/score", b'{"items": [1], "bids": [', b"-1,", b"1]}", 422, "bids"),
    "wide user": ("POST", "/score", b'{"items": [1], "user": {', b'"a":1,', b'"b":1}}', 422, "user"),
    "wide body": ("POST", "/score", b"{", b'"a":1,', b'"b":1}', 422, "body"),
    "list of lists": ("POST", "/score", b"[", b"[],", b"[]]", 422, "body"),
    "deep user": ("POST", "/score", USER, b"[" * 500 + b"]" * 500 + b",", b"1]}}", 413, None),
    "tiny values": ("POST", "/score", b'{"items": {"item_id": [', b'"ab",', b"1]}}", 413, None),
    "put items": ("PUT", "/items", b'{"items": [', b"{},", b"{}]}", 422, "items"),
    "put users": ("PUT", "/users", b'{"users": [{"age": [', b"[],", b"1]}]}", 413, None),
    "feedback": ("POST", "/feedback", b'{"events": [', b"1,", b"1]}", 422, "events"),
}


@pytest.mark.parametrize("name", INFLATING)
def test_a_body_that_would_inflate_is_refused_unparsed(server, name):
    method, path, head, unit, tail, status, field = INFLATING[name]
    replies = four_at_once(server, method, path, filled(head, unit, tail))
    assert {(reply.status_code, reply.json().get("field")) for reply in replies} == {(status, field)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "size"),
    [(b"1.5,", 17), (b'"ab",', 14), (b"[" * 500 + b"]" * 500 + b",", 4)],
    ids=["numbers", "text", "lists"],
)
def test_the_heaviest_bodies_that_are_parsed_take_turns(server, unit, size):
    replies = four_at_once(server, "POST", "/score", filled(USER, unit, b"1]}}", size))
    assert {(reply.status_code, reply.json().get("field")) for reply in replies} == {(422, "user.age")}


def test_a_list_that_is_one_long_text_is_not_split_whole(server):
    body = filled(b'{"items": [1], "user": {"liked_genres": "', b"ab|", b'"}}')
    assert {reply.json()["field"] for reply in four_at_once(server, "POST", "/score", body)} == {"user.liked_genres"}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["objects", "columns", "ids"])
def test_requests_at_the_documented_limits_are_scored(server, form):
    rows = [
        {"item_id": f"{at:,} [{{".ljust(255, "x"), "price": at / 8, "brand": f"b{at}", "genres": [1, 2, 3]}
        for at in range(100_000)
    ]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    items = {"objects": rows, "columns": columns, "ids": columns["item_id"]}[form]
    body = orjson.dumps({"items": items, "bids": [1] * 100_000}).ljust(32 * MIB)
    assert [len(reply.json()["scores"]) for reply in four_at_once(server, "POST", "/score", body)] == [100_000] * 4


def test_a_long_body_need_not_declare_its_length(server):
    body = orjson.dumps({"items": list(range(100_000))})
    assert len(server.post("/score", content=iter([body[:1000], body[1000:]])).json()["scores"]) == 100_000
    assert server.post("/score", content=iter([b" " * MIB] * 33)).status_code == 413


@pytest.mark.slow
def test_stalled_uploads_hold_little_and_lock_nobody_out(server):
    def stall(connection):
        with suppress(OSError):  # the server reads no more, or has cut it off
            connection.sendall(b"POST /score HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (32 * MIB))
            connection.sendall(most)

    most, address = b" " * (31 * MIB), ("127.0.0.1", server.base_url.port)
    with within_400_mib(server), ExitStack() as stack, ThreadPoolExecutor(40) as pool:
        list(pool.map(stall, [stack.enter_context(socket.create_connection(address, 3)) for _ in range(40)]))
        assert server.get("/healthz").status_code == 200
        for size in (100, 100_000, 8 * MIB):
            assert server.post("/score", content=orjson.dumps(SMALL).ljust(size)).status_code == 200
