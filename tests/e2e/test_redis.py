"""What can go wrong with a real Redis, beyond the contract in test_store.py, and replicas that share one."""

import logging.handlers
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from coldrank import Ranker
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import DiskError, SpecError, StateError
from coldrank.live.opening import open_store
from coldrank.live.siblings import Siblings
from coldrank.serving import Serving
from live_support import (
    Live,
    RedisServer,
    event,
    eventually,
    free_port,
    learner_process,
    metric,
    taste,
    writable,
    write,
)
from support import coldrank

PASSWORD = RedisServer.PASSWORD


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def store(redis):
    return open_store(redis.url)


@contextmanager
def refused(message, kind=StateError):
    with pytest.raises(kind, match=message) as raised:
        yield
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--appendonly", "no"], "no append-only file"),
        (["--appendonly", "no", "--rename-command", "CONFIG", ""], "no append-only file"),
        (["--maxmemory-policy", "allkeys-lru"], "allkeys-lru"),
        (["--cluster-enabled", "yes", "--cluster-port", free_port()], "cluster mode"),
        (["--replicaof", "127.0.0.1", free_port()], "read-only replica"),
    ],
    ids=["volatile", "volatile and managed", "evicting", "cluster", "replica"],
)
def test_an_unfit_redis_is_refused_untouched(tmp_path, options, message):
    with RedisServer(tmp_path, *options) as server:
        with refused(message):
            open_store(server.url)
        assert server.client.dbsize() == 0


@pytest.mark.parametrize(
    ("options", "warnings"),
    [([], []), (["--appendfsync", "everysec"], ["does not sync"]), (["--rename-command", "CONFIG", ""], ["not say"])],
)
def test_a_write_survives_a_kill_and_a_risk_from_power_cuts_is_logged(tmp_path, monkeypatch, options, warnings):
    handler = logging.handlers.BufferingHandler(10)
    monkeypatch.setattr(logging.getLogger("coldrank"), "handlers", [handler])
    with RedisServer(tmp_path, *options) as server:
        store = open_store(server.url)
        assert all(word in line.getMessage() for word, line in zip(warnings, handler.buffer, strict=True))
        write(store, {"item": {1: b"a"}}, "ab")
        with server.killed(), refused("does not answer"):
            write(store)
        assert (write(store), store.rows("item", [1]), len(store.seen_events(["a", "b"]))) == (3, {1: b"a"}, 2)


def test_a_managed_redis_without_a_file_or_admin_commands_serves_once_that_is_asked_for(tmp_path):
    """ElastiCache has no append-only file, and refuses these commands."""
    forbidden = ("CONFIG", "BGREWRITEAOF", "BGSAVE", "SAVE", "DEBUG", "REPLICAOF", "SHUTDOWN")
    renames = [word for command in forbidden for word in ("--rename-command", command, "")]
    with RedisServer(tmp_path, "--appendonly", "no", "--maxmemory-policy", "volatile-lru", *renames) as server:
        with refused(r"add \?persistence=managed"):
            open_store(server.url)
        with pytest.raises(SpecError, match="persistence=managed"):
            open_store(f"{server.url}?persistence=none")
        store, replica = (open_store(f"{server.url}?persistence=managed") for _ in range(2))
        write(store, {"item": {1: b"a"}}, "ab")
        store.scrub()
        assert (replica.head(), replica.rows("item", [1])) == (2, {1: b"a"})


def test_a_write_that_is_not_in_the_file_yet_is_not_acknowledged(redis, store, monkeypatch):
    monkeypatch.setattr("coldrank.live.redis.store._BUSY_SECONDS", 0.1)
    redis.client.config_set("appendfsync", "everysec")  # with which Redis answers though it could not write

    def fill_the_disk_and_write():
        with store.exclusive():
            psutil.Process(redis.process.pid).rlimit(psutil.RLIMIT_FSIZE, (1, 1))
            store.append({"item": {1: b"a"}})

    with refused("cannot write its append-only file"):
        fill_the_disk_and_write()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("CONFIG SET appendonly no", "no append-only file"),
        (f"REPLICAOF 127.0.0.1 {free_port()}", "read-only replica"),
        ("ACL SETUSER default -zadd", "does not let this user write"),
        ("SET coldrank:marks theirs", "others' data"),
    ],
    ids=["volatile", "demoted", "forbidden", "foreign key"],
)
def test_a_redis_that_turns_unfit_takes_no_part_of_a_write(redis, store, command, message):
    redis.client.execute_command(*command.split())
    with refused(message):
        write(store, {"item": {1: b"a"}}, "a")
    assert (store.head(), store.rows("item", [1])) == (0, {})


def test_a_full_redis_fails_a_write_whole_and_can_be_emptied(redis, store):
    def fill():
        for at in range(1000):
            keys = range(500 * at, 500 * at + 500)
            write(store, {"item": dict.fromkeys(range(500), b"%d" % at)}, [f"{key:0200}" for key in keys])

    redis.client.config_set("maxmemory", redis.client.info()["used_memory"] + 3_000_000)
    with refused("is full", DiskError):
        fill()
    redis.client.config_set("maxmemory", redis.client.info()["used_memory"] - 1_000_000)
    late = open_store(redis.url)
    head, rows = late.changed(0)
    assert set(rows["item"].values()) == {b"%d" % (head // 500 - 1)}
    assert redis.client.hlen("coldrank:marks") == head == 500 * len(list(late.batches(0)))
    late.release(head, head, 1)
    assert {key.decode() for key in redis.client.scan_iter()} == {
        f"coldrank:{name}" for name in ("state", "writers", "rows", "order")
    }
    assert write(store, ids="a") == head + 1


def test_a_writer_that_outlasts_its_lock_is_fenced_off(redis, store, monkeypatch):
    """To the others it is the same as one that was killed. The second block writes nothing, as the learner's."""
    monkeypatch.setattr("coldrank.live.redis.store.LEASE_SECONDS", 0.2)

    def stall():
        with store.exclusive():
            store.append({"item": {1: b"stale"}})
            with open_store(redis.url).exclusive():
                pass

    with refused("outlasted its lock"):
        stall()
    monkeypatch.undo()
    assert (store.rows("item", [1]), write(store)) == ({}, 1)


def test_a_write_whose_reply_is_lost_applies_once(redis):
    lost = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", redis.port)) as server:
                other, doomed = {server: self.request, self.request: server}, False
                while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                    if doomed and data.startswith(b"*3") and source is server:
                        return lost.append(data)
                    doomed = b"precious" in data and not lost
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        try:
            store = open_store(redis.url.replace(str(redis.port), str(relay.server_address[1])))
            assert write(store, {"item": {1: b"precious"}}, "ab") == 2
            assert (len(lost), store.standing()) == (1, (2, (2, 0)))
        finally:
            relay.shutdown()


def test_a_flush_is_noticed_even_after_a_newcomer_has_begun_again(redis, store):
    write(store)
    redis.client.flushall()
    with refused("was flushed"):
        write(store)
    assert write(open_store(redis.url), ids="abc") == 3
    with refused("was flushed"):
        store.changed(1)


def test_a_restore_is_noticed_even_after_a_newcomer_has_written_past_it(redis, store, tmp_path):
    reader = open_store(redis.url)
    write(store)
    shutil.copytree(redis.folder, tmp_path / "copy")
    assert write(store) == reader.head()
    with redis.killed():
        redis.folder.rename(tmp_path / "whole")
        (tmp_path / "copy").rename(redis.folder)
    assert write(open_store(redis.url), ids="abc") == 4
    for attempt in (reader.head, lambda: write(store)):
        with refused("has lost writes"):
            attempt()
    with redis.killed():
        shutil.rmtree(redis.folder)
        (tmp_path / "whole").rename(redis.folder)
    assert write(store) == reader.head() == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [("HSET coldrank:state format 9", "format 9"), ("DEL coldrank:state", "lacks"), ("DEL coldrank:rows", "lacks")],
)
def test_another_format_or_a_damaged_state_is_refused(redis, store, command, message):
    write(store, {"item": {1: b"a"}})
    redis.client.execute_command(*command.split())
    with refused(message):
        open_store(redis.url)


def test_a_late_replica_reads_in_pages(redis, store):
    for start in range(0, 20_000, 1000):
        write(store, {"item": dict.fromkeys(range(start, start + 1000), b"a")})
    redis.client.config_resetstat()
    assert len(store.changed(0)[1]["item"]) == 20_000
    assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] > 5


def test_unix_sockets_tls_databases_and_a_confined_user(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with RedisServer(tmp_path, "--unixsocket", "s", *tls) as server:
        rights = "+@read +@write +@scripting +info +select ~coldrank:*"
        server.client.execute_command("ACL", "SETUSER", "app", "on", ">p@ss/", *rights.split())
        write(open_store(f"unix://app:p%40ss%2F@{tmp_path}/s?db=1"))
        secure = f"rediss://:{PASSWORD}@127.0.0.1:{port}"
        assert [open_store(f"{secure}/{db}?ssl_ca_certs={certificate}").head() for db in (0, 1)] == [0, 1]
        with refused("certificate"):
            open_store(secure)


@pytest.mark.parametrize(
    "url",
    [
        *("redis://:{}/x@127.0.0.1", "redis://{}#x@127.0.0.1", "redis://{}:1/2@127.0.0.1", "redis://:{}"),
        *("redis:/:{}@127.0.0.1", "redis://127.0.0.1?{}=1", "redis://:{}@127.0.0.1/one", "reddis://:{}@127.0.0.1"),
    ],
)
def test_a_malformed_url_is_not_quoted(url):
    pytest.importorskip("redis")
    with refused("--state: expected", SpecError):
        open_store(url.format(PASSWORD))


def test_a_wrong_password_is_not_quoted(redis):
    with refused("refused the user or password"):
        open_store(redis.url.replace(PASSWORD, f"{PASSWORD}x"))


def test_a_password_that_redis_echoes_is_hidden(tmp_path):
    server = RedisServer(tmp_path, "--requirepass", "", "--rename-command", "AUTH", "")
    server.client.connection_pool.connection_kwargs["password"] = None
    with server, refused(r"unknown command.*\*\*\*"):
        open_store(server.url)


@pytest.mark.slow
def test_the_command_explains_a_missing_package_and_a_missing_server(redis, bundle_path):
    hidden = "import sys; sys.modules['redis'] = None; from coldrank.cli import main; main()"
    command = [sys.executable, "-c", hidden, "serve", bundle_path, "--state", redis.url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "[cluster] extra" in done.stderr) == (1, 1, True)
    redis.kill()
    done = coldrank("serve", bundle_path, env={"COLDRANK_STATE": redis.url})
    assert (done.returncode, done.stderr.count("\n"), PASSWORD in done.stderr) == (1, 1, False)
    assert f"127.0.0.1:{redis.port}" in done.stderr


def test_feedback_from_racing_replicas_counts_once(redis, bundle_path):
    replicas = [Live(bundle_path, redis.url) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        receipts = pool.map(lambda live: [live.send(event(at, 1, "u", at, at)) for at in range(30)], replicas)
        assert sum(stored for each in receipts for stored, _, _ in each) == 30
    for live in (*replicas, Live(bundle_path, redis.url)):
        assert (live.inputs("u")["user_rate"], live.inputs("u")["clicked"]) == ([30, 30], list(range(29, 21, -1)))


def test_a_version_that_comes_in_an_outage_is_swapped_in_after_it(redis, store, bundle_path, tmp_path):
    registry = ModelRegistry.create(tmp_path / "models")
    registry.publish(bundle_path)
    serving = Serving(registry.path, lambda path: Ranker(path, device="cpu", threads=1), store)
    registry.publish(bundle_path)
    with redis.killed(), refused("does not answer"):
        serving.follow_models()
    serving.follow_models()
    assert (serving.refused, serving.version.ranker.bundle.folder.source) == ({}, registry.folder(2))


def put(client, item):
    return client.put("/items", json={"items": [{"item_id": item, "price": 3}]})


def knows(client, *items):
    """On a new connection, which any worker may take."""
    with httpx.Client(base_url=client.base_url, trust_env=False, timeout=120, verify=False) as anywhere:
        reply = anywhere.post("/score", json={"items": items, "timeout_ms": 1e5})
    return reply.raise_for_status().json()["unknown_items"] == 0


@pytest.mark.slow
def test_replicas_through_a_freeze_and_a_kill_of_redis(redis, bundle_path):
    """One call to the frozen Redis would outlast the client's patience."""
    patient = f"{redis.url}?socket_timeout=600"
    with writable(bundle_path, patient, "--workers", 2) as first, writable(bundle_path, redis.url) as second:
        for at in range(20):
            put(first, f"new {at}").raise_for_status()
            with redis.frozen():
                assert all(knows(first, f"new {at}") for _ in range(3))
        eventually(lambda: knows(second, "new 19"))

        with redis.frozen():
            assert [first.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
            reply = put(second, "frozen out")
            assert (reply.status_code, reply.headers["retry-after"], knows(second, "new 0")) == (503, "1", True)
            assert metric(second, "coldrank_state_age_seconds") > 1

        with redis.killed():
            workers = [
                each for each in psutil.Process(first.process.pid).children() if "spawn_main" in each.cmdline()[-2]
            ]
            workers[0].kill()
            eventually(lambda: "A worker cannot start yet" in first.log())
            assert (knows(first, "new 19"), put(first, "lost").status_code) == (True, 503)

        eventually(lambda: put(first, "after").is_success)
        eventually(lambda: knows(second, "new 0", "after"))
        assert not knows(second, "lost")
        shown = [
            reply.text,
            *(each.log() + each.get("/model").text + each.get("/metrics").text for each in (first, second)),
        ]
        assert PASSWORD not in "".join(shown)


def sibling(tmp_path_factory, catch_up):
    """The folder in which another worker, as it seems, is listening."""
    folder = tmp_path_factory.mktemp("workers")
    other = Siblings(folder, catch_up)
    next(folder.glob("*.worker")).rename(folder / f"{psutil.Process().ppid()}.worker")
    return folder, other


def test_a_write_that_another_worker_cannot_read_is_not_acknowledged(tmp_path_factory, monkeypatch):
    def fail():
        raise StateError

    monkeypatch.setattr("coldrank.live.siblings._WAIT_SECONDS", 300)
    folder, _ = sibling(tmp_path_factory, fail)
    with refused("safe to send again"), Siblings(folder, list).catching_up():
        pass


def test_a_worker_that_missed_a_write_catches_up_once_before_it_scores(tmp_path_factory, monkeypatch):
    over, caught_up = threading.Event(), []

    def catch_up():
        caught_up.append(1) if threading.current_thread() is scoring else over.wait()

    monkeypatch.setattr("coldrank.live.siblings._WAIT_SECONDS", 0.01)
    scoring, (folder, other) = threading.current_thread(), sibling(tmp_path_factory, catch_up)
    other.catch_up_if_overdue()
    with Siblings(folder, list).catching_up():
        assert caught_up == []
    other.catch_up_if_overdue()
    other.catch_up_if_overdue()
    assert caught_up == [1]
    over.set()


@pytest.mark.slow
def test_the_learner_waits_out_a_kill_of_redis(redis, run_path, bundle_path, tmp_path):
    registry, live, log = ModelRegistry.create(tmp_path / "models"), Live(bundle_path, redis.url), tmp_path / "log"
    registry.publish(bundle_path)
    options = ("--label-window", 0, "--every", 0.1, "--learning-rate", 0.001)
    with (
        open(log, "w") as output,
        learner_process(run_path, redis.url, registry.path, *options, stderr=output) as process,
    ):

        def said(text):
            assert process.poll() is None, log.read_text()
            return text in log.read_text()

        live.send(*(row | {"click": 1} for row in taste(400, "first")))
        eventually(lambda: said("Learned") and live.store.backlog().since is None)
        with redis.killed():
            eventually(lambda: said("Waiting to go on"))
        live.send(*taste(6000))
        eventually(lambda: said("Published version 2"))
        assert said("Learning from position 300")
        assert not said(PASSWORD)
    swapped = Live(registry.folder(2), redis.url)
    assert swapped.inputs(3)["user_rate"] == live.inputs(3)["user_rate"]
