"""Two shards on Ray beside one process. `test_cluster.py` runs these, in order, in namespaces of their own."""

import os
import re
from itertools import groupby

import httpx
import psutil
import pytest
from cluster_checks import LIMITS, WRITING, command, env, registry, replicas, unroutable, unroutable_before  # noqa: F401

from coldrank.bundle.bundle import Bundle
from live_support import altered, eventually, writable
from shard_support import DELETED, EVENTS, FOR_ALL, RANK_BY, TWINS, USER, WRITTEN, sharded_model

IDS = [*range(149, -1, -1), *TWINS, "unknown"]
CANDIDATES = {"item_id": IDS, "recall_score": [at % 7 / 7 for at in range(len(IDS))]}
BIDS = [at * 7 % 5 for at in range(len(IDS))]
REQUESTS = [{"items": "all"} | options for options in FOR_ALL] + [
    {"items": items} | options
    for items in (IDS, CANDIDATES)
    for options in (
        {},
        {"top_k": 100, "bids": BIDS},
        {"top_k": 9, "bids": BIDS, "rank_by": RANK_BY},
        {"top_k": 9, "where": {"price": {"max": 40}}, "exclude": [2]},
    )
]


@pytest.fixture(scope="module")
def bundle(built):
    return sharded_model(built) / "bundle"


@pytest.fixture(scope="module")
def one(bundle, tmp_path_factory):
    with writable(bundle, tmp_path_factory.mktemp("state"), "--device", "cpu", *LIMITS) as client:
        yield client


@pytest.fixture(scope="module")
def many(registry, tmp_path_factory, env):  # noqa: F811
    log, state = tmp_path_factory.mktemp("log") / "log", tmp_path_factory.mktemp("state")
    with command(log, env, registry.path, "--shards", 2, "--state", state, "--device", "cpu", "--port", 0, *LIMITS):
        url = re.search(r"Serving at ([^\s\"]+)", log.read_text())[1]
        with httpx.Client(base_url=url, headers=WRITING, timeout=180, trust_env=False) as client:
            client.log = log.read_text
            yield client


def score(client, request):
    return client.post("/score", json=USER | request)


def assert_same(many, one):
    """Every digit agrees, since one machine has one path, and a score does not depend on the other candidates."""
    replies = [score(one, request).raise_for_status().json() | {"model": ""} for request in REQUESTS]
    for request, expected in zip(REQUESTS, replies, strict=True):
        assert score(many, request).raise_for_status().json() | {"model": ""} == expected, request
    return replies


def mapped_terms(process):
    """The bytes of each private copy's item terms that a process has mapped."""
    files = [each.path for each in process.memory_maps() if "/catalog/" in each.path]
    return [sum(map(os.path.getsize, some)) for _, some in groupby(sorted(files), os.path.dirname)]


def assert_names_the_second_shard(client, items):
    reply = score(client, {"items": items, "top_k": 3, "timeout_ms": 2000})
    assert (reply.status_code, "shard 2 of 2" in reply.text) == (503, True)


def test_a_shard_that_hangs_fails_only_the_requests_that_need_it(many, one):
    """It comes before the writes, after which these items share counters that have moved, and so need no shard."""
    [second] = replicas("Shard2")
    unknown = {"items": TWINS, "timeout_ms": 20_000}
    second.suspend()
    try:
        assert_names_the_second_shard(many, IDS)
        replies = [score(many, unknown).raise_for_status().json() for _ in range(4)]
    finally:
        second.resume()
    assert replies == [score(one, unknown).json()] * 4


def test_two_shards_answer_as_one_server_does_before_and_after_each_kind_of_write(many, one):
    replies = [assert_same(many, one)]
    for writes in (
        [("PUT", "/items", {"items": WRITTEN})],
        [("DELETE", f"/items/{key}", None) for key in DELETED],
        [("POST", "/feedback", {"events": EVENTS})],
    ):
        for method, path, body in writes:
            for client in (one, many):
                client.request(method, path, json=body).raise_for_status()
        replies.append(assert_same(many, one))
        assert replies[-1] != replies[-2]


@pytest.mark.parametrize(
    "fault",
    [{}, {"top_k": 1, "bids": [1]}, {"top_k": 1, "where": {"price": "a secret"}}, {"top_k": 1, "user": {"a": 1}}],
)
def test_refusals_are_those_of_one_server(many, one, fault):
    ours, theirs = (score(client, {"items": "all"} | fault) for client in (many, one))
    assert (ours.status_code, ours.text) == (422, theirs.text)
    assert "a secret" not in many.log()


def test_each_shard_has_half_of_the_terms_and_the_front_none(many, one):
    [whole], [front] = mapped_terms(psutil.Process(one.process.pid)), replicas("Front")
    assert [mapped_terms(each) for each in replicas("Shard")] == [[pytest.approx(whole / 2, rel=0.05)]] * 2
    assert mapped_terms(front) == []


def test_a_swap_leaves_one_version_on_each_shard(many, one, registry, bundle, tmp_path):  # noqa: F811
    other = altered(bundle, tmp_path / "other", lambda name, text: text + " " * (name == "card.json"))
    registry.publish(other)
    eventually(lambda: many.get("/readyz").json()["model"] == Bundle(other).version)
    assert_same(many, one)
    eventually(lambda: [len(mapped_terms(each)) for each in replicas("Shard")] == [1, 1])


def test_a_shard_that_is_down_is_named_and_its_replacement_has_every_write(many, one):
    [second] = replicas("Shard2")
    second.suspend()
    try:
        assert_names_the_second_shard(many, "all")
    finally:
        second.kill()
    assert_same(many, one)


def test_nothing_tried_another_host(unroutable_before):  # noqa: F811
    assert unroutable() == unroutable_before
