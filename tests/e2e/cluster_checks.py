"""The Ray application beside one process. `test_cluster.py` runs these, in order, in namespaces of their own."""

import contextlib
import fcntl
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from live_support import TOKEN, altered, eventually, metric
from support import COLDRANK, serving

SCORE_TOKEN = "score-secret-77c1"
SCORING, WRITING = ({"authorization": f"Bearer {token}"} for token in (SCORE_TOKEN, TOKEN))
LIMITS = ["--timeout-ms", 120_000, "--max-body-mb", 1, "--max-candidates", 90_000]
IDS = list(range(600))
USER = {"user": {"user_id": 7, "age": 31}, "context": {"tab": 1}}


def unroutable():
    """The kernel's count of connections and datagrams that had nowhere to go."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6")
    more = re.search(r"Ip6OutNoRoutes\s+(\d+)", six.read_text())[1] if six.exists() else 0
    return int(counts[names.index("OutNoRoutes")]) + int(more)


@pytest.fixture(scope="module", autouse=True)
def unroutable_before():
    assert os.getpid() == 1, "run tests/e2e/test_cluster.py instead"
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", 9))  # loopback is still down, which shows that the count counts
        assert unroutable()
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    return unroutable()


@pytest.fixture(scope="module")
def env():
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for Ray's sockets
        yield {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": "ray-secret", "COLDRANK_TOKEN": TOKEN}


@contextlib.contextmanager
def command(log, env, *arguments):
    """`coldrank cluster`, once it serves."""
    with open(log, "w") as output:
        words = [*COLDRANK, "cluster", *map(str, arguments)]
        process = subprocess.Popen(words, stdout=output, stderr=output, env=os.environ | env)
    try:
        eventually(lambda: "Serving at" in log.read_text() or process.poll() is not None)
        assert process.poll() is None
        yield process
    finally:
        process.terminate()
        process.wait(120)
        print(log.read_text())


@pytest.fixture(scope="module")
def bundle(bundle_path):
    return bundle_path


@pytest.fixture(scope="module")
def registry(tmp_path_factory, bundle):
    registry = ModelRegistry.create(tmp_path_factory.mktemp("models"))
    registry.publish(bundle)
    return registry


@pytest.fixture(scope="module")
def one(bundle_path, tmp_path_factory, env):
    options = ["--state", tmp_path_factory.mktemp("state"), "--device", "cpu", "--drain-s", 0, *LIMITS]
    with serving(bundle_path, *options, env=env) as client:
        yield client


@pytest.fixture(scope="module")
def many(registry, tmp_path_factory, env):
    log, state = tmp_path_factory.mktemp("log") / "log", tmp_path_factory.mktemp("state")
    options = ["--state", state, "--device", "cpu", "--min-part", 2, "--port", 0, *LIMITS]
    with command(log, env | {"COLDRANK_SCORE_TOKEN": SCORE_TOKEN}, registry.path, *options) as process:
        url, ray = (re.search(rf"{words} at ([^\s\"]+)", log.read_text())[1] for words in ("Serving", "Started Ray"))
        with httpx.Client(base_url=url, headers=SCORING, timeout=180, trust_env=False) as client:
            client.process, client.log, client.ray = process, log.read_text, ray
            yield client


def replicas(kind="Scorer"):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if f"ServeReplica:coldrank:{kind}" in "".join(each.info["cmdline"] or [])]


def score(client, **request):
    return client.post("/score", json=USER | request)


def assert_same(many, one, **request):
    ours, theirs = (score(client, **request).raise_for_status().json() for client in (many, one))
    assert ours == theirs | {"scores": pytest.approx(theirs["scores"], abs=1e-6)}
    return ours


FORMS = {
    "ids": [*IDS, "601", "é", 99_999],
    "rows": [{"item_id": key, "price": key + 0.5} if key % 3 else {"item_id": str(key)} for key in IDS],
    "columns": {"item_id": IDS, "price": [key + 0.5 if key > 250 else None for key in IDS]},
    "one": [5],
    "none": [],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_answer_is_that_of_one_process(many, one, form):
    items = FORMS[form]
    bids = [(at * 7) % 5 for at in range(len(items["item_id"] if form == "columns" else items))]
    for options in ({}, {"top_k": 10}, {"top_k": 10, "bids": bids}, {"bids": bids}):
        assert_same(many, one, items=items, **options)


def test_the_whole_catalog_is_ranked_as_by_one_process(many, one):
    assert_same(many, one, items="all", top_k=20, where={"price": {"max": 40}}, exclude=[1, 2])


def test_ties_keep_the_requests_order_across_parts(many, one):
    reply = assert_same(many, one, items=[9, "8", 7, "9", 5, 4], bids=[0, 0, 0, 0, 1, 0], top_k=5)
    assert reply["items"] == [5, 9, "8", 7, "9"]


@pytest.mark.parametrize(
    ("request_", "status", "field"),
    [
        ({"items": [*IDS, None]}, 422, "items[600]"),
        ({"items": [1, 2, {"item_id": 3}, {"item_id": 4}]}, 422, "items[2]"),
        ({"items": {"item_id": IDS, "price": [*IDS[1:], "dear"]}}, 422, "items.price[599]"),
        ({"items": IDS, "user": {"agee": 3}}, 422, "user.agee"),
        ({"items": IDS, "bids": [1]}, 422, "bids"),
        ({"items": [1] * 90_001}, 422, "items"),
        ({"items": ["x" * 4000] * 300}, 413, None),
        ({"items": IDS, "timeout_ms": 1e-6}, 503, None),
    ],
)
def test_refusals_are_those_of_one_process(many, one, request_, status, field):
    ours, theirs = (score(client, **request_) for client in (many, one))
    assert (ours.status_code, ours.json().get("field"), ours.text) == (status, field, theirs.text)


def test_a_refusal_is_logged_with_its_fields(many):
    many.post("/score", json={"items": None}, headers={"x-request-id": "logged"})
    eventually(lambda: '"request_id":"logged","method":"POST","route":"/score","status":422' in many.log())


def test_the_other_endpoints_and_the_token(many, one):
    for path in ("/healthz", "/readyz", "/model"):
        assert many.get(path).json() == one.get(path).json()
    before = metric(many, "coldrank_candidates_total")
    reply = many.post("/score", json={"items": IDS, "timeout_ms": 1e300}, headers={"x-request-id": "mine"})
    assert reply.headers["x-request-id"] == "mine"
    assert metric(many, "coldrank_candidates_total") == before + len(IDS)
    assert many.post("/score", json={"items": IDS}, headers=WRITING).status_code == 401
    assert many.put("/items", json={"items": [{"item_id": 1}]}).status_code == 401


def test_a_write_is_in_the_next_answer(many, one):
    items = ["new", 700, 701, 702, "newer", 703]
    before = assert_same(many, one, items=items)
    rows = [{"item_id": key, "price": 900} for key in ("new", "newer", 701)]
    for client in (one, many):
        client.put("/items", json={"items": rows}, headers=WRITING).raise_for_status()
        client.delete("/items/703", headers=WRITING).raise_for_status()
    after = assert_same(many, one, items=items)
    assert (before["unknown_items"], after["unknown_items"]) == (2, 1)
    assert after["scores"][2] != before["scores"][2]
    assert "/items/703" not in many.log()


def test_a_request_needs_every_scorer_and_waits_only_until_its_deadline(many):
    first, second = replicas()
    for scorer in (first, second):
        score(many, items=IDS).raise_for_status()
        scorer.suspend()
        try:
            reply = score(many, items=IDS, timeout_ms=500)
        finally:
            scorer.resume()
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")


@pytest.fixture(scope="module")
def load(many, bundle_of):
    """In `with load() as until`, clients check each answer. `until` waits for a test of the versions that answered."""
    expected = {}
    for model in ("cold", "two-tower"):
        with Ranker(bundle_of(model), device="cpu") as ranker:
            expected[ranker.version] = pytest.approx(ranker.score(**USER, items=IDS).scores.tolist(), abs=1e-6)

    @contextlib.contextmanager
    def run():
        answered, stop = [], threading.Event()

        def ask():
            for _ in range(3000):
                reply = score(many, items=IDS).raise_for_status().json()
                assert reply["scores"] == expected[reply["model"]]
                answered.append(reply["model"])
                if stop.wait(0.05):
                    return

        def until(check):
            eventually(lambda: check(answered) or any(client.done() for client in clients))

        with ThreadPoolExecutor(3) as pool:
            clients = [pool.submit(ask) for _ in range(3)]
            try:
                until(bool)
                yield until
            finally:
                stop.set()
        for client in clients:
            client.result()

    return run


def test_each_request_has_one_version_while_scorers_swap_at_different_moments(load, registry, bundle_of):
    late = replicas()[0]
    with load() as until:
        for bundle in (bundle_of("two-tower"), bundle_of("cold")):
            version = Bundle(bundle).version
            late.suspend()
            try:
                registry.publish(bundle)
                threading.Event().wait(1)  # time for the other one to get ahead; nothing fails if it does not
            finally:
                late.resume()
            until(lambda answered, version=version: answered[-1] == version)


def test_a_version_that_a_scorer_cannot_load_is_refused(many, one, registry, bundle_path, tmp_path):
    broken = altered(bundle_path, tmp_path / "broken", lambda _, text: text.replace("pair_scores", "pair_sores"))
    registry.publish(broken)
    eventually(lambda: metric(many, "coldrank_refused_versions"))
    assert_same(many, one, items=IDS)
    eventually(lambda: "a scorer cannot load it" in many.log())
    registry.pin("3")


def test_no_request_fails_when_a_scorer_dies_under_load(many, one, load):
    victim, survivor = replicas()
    expected = score(many, items=IDS * 150, top_k=3).json()
    with load() as until, ThreadPoolExecutor(8) as pool:
        # Serve itself resends what a replica had not accepted. Long requests make it die with parts that it had.
        busy = victim.cpu_times().user + 0.2
        long = [pool.submit(score, many, items=IDS * 150, top_k=3) for _ in range(16)]
        until(lambda _: victim.cpu_times().user > busy)
        victim.kill()
        assert [reply.result().json() for reply in long] == [expected] * len(long)
        before = metric(many, "coldrank_requests_total", status="200")
        until(lambda _: metric(many, "coldrank_requests_total", status="200") > before + 10)
    eventually(lambda: set(replicas()) - {victim, survivor})
    survivor.kill()
    assert_same(many, one, items=IDS)


def test_the_only_ports_beyond_loopback_need_rays_token(many):
    listening = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    wide = [each for each in listening if not each.laddr.ip.endswith("127.0.0.1")]
    assert {each.pid for each in wide} <= {each.pid for each in replicas("")}
    for each in wide:
        with grpc.insecure_channel(f"127.0.0.1:{each.laddr.port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=60)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_joining_by_address_and_the_manuals_serve_config(many, bundle_of, env, tmp_path):
    """Each takes the place of the application before it."""
    env = env | {"RAY_AUTH_MODE": "token"}
    cold, tower = bundle_of("cold"), bundle_of("two-tower")

    def served():
        reply = score(many, items=IDS, timeout_ms=120_000)
        return reply.json()["model"] if reply.is_success else reply.status_code

    with command(tmp_path / "log", env, tower, "--address", many.ray, "--replicas", 1) as process:
        eventually(lambda: served() == Bundle(tower).version)
    assert process.returncode == 0
    eventually(lambda: served() == 404)

    [config] = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/ray.md").read_text(), re.S)
    (tmp_path / "serve.yaml").write_text(config.replace("/models", str(cold)))
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    run = [Path(sys.executable).with_name("serve"), "run", "--address", many.ray, "--non-blocking", "serve.yaml"]
    subprocess.run(run, cwd=tmp_path, env=os.environ | env, check=True, timeout=300)
    eventually(lambda: served() == Bundle(cold).version)


def test_sigterm_leaves_nothing_and_nothing_tried_another_host(many, unroutable_before):
    family = psutil.Process(many.process.pid).children(recursive=True)
    many.process.terminate()
    assert many.process.wait(120) == 0
    assert psutil.wait_procs(family, timeout=60)[1] == []
    assert unroutable() == unroutable_before
