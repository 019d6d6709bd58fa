"""Splits and shadows, in one process."""

import io
import json
import logging
import threading
import tracemalloc
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import SpecError, StoreError
from coldrank.http.app import Service
from coldrank.http.settings import Settings
from coldrank.live.export.files import export_events
from coldrank.live.opening import open_store
from coldrank.serving import Serving
from coldrank.traffic.report import report
from feed_support import objectives_model
from live_support import TOKEN, altered, event, eventually, metric
from timed_support import timed_model

LOAD = partial(Ranker, device="cpu", threads=1)


@pytest.fixture
def registry(tmp_path, bundles):
    registry = ModelRegistry.create(tmp_path / "models")
    for bundle in bundles:
        registry.publish(bundle)
    return registry


class Server:
    """One worker. Its chores run only when a test calls them."""

    running = ExitStack()

    def __init__(self, registry, state, **settings):
        self.registry, self.store = registry, open_store(state)
        self.serving = Serving(registry.path, LOAD, self.store)
        self.service = Service(self.serving, Settings(bundle=registry.path, token=TOKEN, timeout_ms=1e5, **settings))
        self.client = TestClient(self.service, headers={"authorization": f"Bearer {TOKEN}"})
        self.sync = self.service._metrics.comparison.sync
        self.running.callback(vars(self.serving).clear)  # FastAPI caches the routes, and so their open bundles
        for endpoint in (self.service._score, self.service._writes):
            self.running.callback(endpoint.scheduler.close)

    def score(self, user, items=(1, 2, 3), **more):
        request = {"user": {"user_id": user}, "items": list(items)} | more
        return self.client.post("/score", json=request).raise_for_status().json()

    def send(self, events):
        self.client.post("/feedback", json={"events": events}).raise_for_status()

    def report(self):
        self.sync()
        return report(self.registry, self.store)

    def users(self, count):
        """By version's number."""
        found = {number: [] for number in self.registry.in_service()}
        for user in range(count):
            request = SimpleNamespace(user={"user_id": user}, context=None)
            found[self.serving.routing.choose(request).stint.number].append(user)
        return found


@pytest.fixture(autouse=True)
def servers_end_with_the_test():
    with Server.running:
        yield


@pytest.fixture
def split(registry, tmp_path):
    registry.split({"1": 50, "2": 50})
    return Server(registry, tmp_path / "state")


def renamed(bundle, path, old, new):
    return altered(bundle, path, lambda _, text: text.replace(f'"{old}"', f'"{new}"'))


def test_what_each_command_does_to_a_split(registry, bundles):
    registry.split({"2": 10, "1": 90})
    since = registry.listing().split.since
    for _ in range(4):  # as a learner does
        registry.publish(bundles[0], keep=2)
    registry.shadow("5")
    registry.split({"1": 90, "2": 10})
    for _ in range(2):
        registry.publish(bundles[0], keep=2)
    assert (registry.numbers(), registry.in_service()) == ([1, 2, 5, 7, 8], [1, 2, 5])
    assert (registry.listing().split.since, registry.current()[0]) == (since, 1)
    assert (registry.roll_back(), registry.in_service(), registry.last_rollback().to) == (1, [1, 5], 1)

    registry.split({"1": 50, "7": 50})
    registry.promote("7")
    registry.publish(bundles[0], keep=2)
    assert (registry.numbers(), registry.in_service()) == ([1, 5, 7, 8, 9], [7, 5])
    assert registry.roll_back() == 1
    registry.split({"1": 50, "5": 50})
    assert not registry.listing().shadows
    registry.unpin()
    assert registry.in_service() == [9]


def test_a_shadow_is_not_served_even_when_it_ends(registry, bundles):
    assert (registry.publish(bundles[0], shadow=True), registry.in_service()) == (3, [2, 3])
    registry.end_shadows()
    assert (registry.in_service(), registry.pinned()) == ([2], 2)


def test_a_version_stays_for_as_long_as_a_delta_of_it_does(registry, bundles):
    registry.publish(bundles[0], keep=2, base=1)
    registry.publish(bundles[0], keep=2)
    assert registry.numbers() == [1, 3, 4]
    registry.publish(bundles[0], keep=2)
    assert registry.numbers() == [4, 5]
    with pytest.raises(StoreError, match="version 1, which this delta changes"):
        registry.publish(bundles[0], base=1)


def test_a_wrong_command_changes_nothing(registry, bundles, tmp_path):
    registry.publish(renamed(bundles[0], tmp_path / "buys", "click", "buy"))
    registry.pin("1")
    before = registry.listing()
    for command, message in [
        (partial(registry.split, {"1": 100}), "two or more"),
        (partial(registry.split, {"1": 110, "2": -10}), "above 0"),
        (partial(registry.split, {"1": float("nan"), "2": 10}), "above 0"),
        (partial(registry.split, {"1": 0.9, "2": 0.1}), "add up to 1,"),
        (partial(registry.split, {"1": 50, "000001": 50}), "twice"),
        (partial(registry.split, {"1": 50, "9": 50}), "no version '9'"),
        (partial(registry.split, {"1": 50, "3": 50}), "data.label is 'click' in one and 'buy'"),
        (partial(registry.shadow, "3"), "cannot be compared"),
        (partial(registry.shadow, "1"), "is pinned"),
        (registry.end_shadows, "no shadow"),
    ]:
        with pytest.raises((SpecError, StoreError), match=message):
            command()
    assert registry.listing() == before


def test_a_folder_of_format_1_opens_and_takes_a_split(registry):
    (registry.path / "models.json").write_text('{"format": "coldrank models", "version": 1, "pinned": 1}')
    assert registry.in_service() == [1]
    registry.split({"1": 50, "2": 50})
    assert (json.loads((registry.path / "models.json").read_text())["version"], registry.in_service()) == (2, [1, 2])


def test_a_user_gets_one_version_however_the_id_is_sent(split, bundles):
    for number, users in split.users(8).items():
        with LOAD(bundles[number - 1]) as ranker:
            for user in users:
                replies = [
                    split.score(user),
                    split.score(f" {user}"),
                    split.score(None, context={"user_id": user + 0.0}),
                ]
                expected = ranker.score(user={"user_id": user}, items=[1, 2, 3]).scores.tolist()
                assert [(reply["model"], reply["scores"]) for reply in replies] == [
                    (ranker.version, pytest.approx(expected, abs=1e-6))
                ] * 3
    assert len({split.score(None)["model"] for _ in range(40)}) == 2
    refused = split.client.post("/score", json={"user": {"user_id": {}}, "items": [1]})
    assert (refused.status_code, refused.json()["field"]) == (422, "user.user_id")


def test_each_version_sees_writes_and_feedback_with_columns_and_histories_of_its_own(registry, bundles, tmp_path):
    def other_names(_, text):
        for old, new in (("price", "cost"), ("clicked", "taken")):
            text = text.replace(f'"{old}"', f'"{new}"')
        return text

    registry.publish(other := altered(bundles[0], tmp_path / "other", other_names))
    registry.split({"1": 50, "3": 50})
    both = Server(registry, tmp_path / "state", max_unlearned=30)
    (alone := ModelRegistry.create(tmp_path / "alone")).publish(other)
    single, user = Server(alone, tmp_path / "its-state"), both.users(10)[3][0]
    before = both.score(user)
    for server, extra in ((both, {"price": 1}), (single, {})):
        server.client.put("/items", json={"items": [{"item_id": 1, "cost": 900} | extra]}).raise_for_status()
        for start in range(0, 100, 20):
            server.send([event(at, at % 2, user, at % 7, at, cost=3, **extra) for at in range(start, start + 20)])
    expected = single.score(user, [{"item_id": 1}, {"item_id": 2, "cost": 5}])
    items = [{"item_id": 1}, {"item_id": 2, "cost": 5, "price": 6}]
    assert both.score(user, items) == expected
    assert Server(registry, tmp_path / "state").score(user, items) == expected  # most of the events have been dropped
    assert both.score(user) != before
    registry.roll_back()
    both.serving.follow_models()
    assert both.score(user, items)["model"] == Bundle(bundles[0]).version


def test_outcomes_are_those_of_the_events_since_the_split(registry, bundles, tmp_path):
    server = Server(registry, tmp_path / "state")
    server.send([event(f"early{user}", 0, user) for user in range(50)])
    registry.split({"1": 50, "2": 50})
    server.serving.follow_models()
    users, random = server.users(300), np.random.default_rng(0)
    clicks = {
        number: random.random((len(each), 8)) < number * random.beta(1, 3, (len(each), 1)) / 2
        for number, each in users.items()
    }
    rows = [
        (f"{user}-{at}", user, bool(click))
        for number, each in users.items()
        for user, own in zip(each, clicks[number], strict=True)
        for at, click in enumerate(own)
    ]
    server.send([event(name, 0, user) for name, user, _ in rows])
    server.sync()
    for _ in range(2):
        server.send([{"event_id": name, "click": 1} for name, _, click in rows if click])
    server.send([{"event_id": f"early{user}", "click": 1} for user in range(50)])

    found = server.report()
    for version in found.versions:
        own = clicks[version.number]
        margin, rate = 1.98 * own.mean(axis=1).std(ddof=1) / np.sqrt(len(own)), version.outcomes["click"].rate
        assert (version.events, rate.value) == (own.size, pytest.approx(own.mean()))
        assert rate.high - rate.value == pytest.approx(margin, rel=0.1)
        gauge = metric(server.client, "coldrank_version_outcome", number=str(version.number), estimate="low")
        assert gauge == pytest.approx(rate.low)
    lift = found.versions[1].outcomes["click"].lift
    assert (lift.value, lift.low > 0) == (pytest.approx(clicks[2].mean() / clicks[1].mean() - 1), True)

    server.store.release(server.store.head(), server.store.head(), float("inf"))
    registry.promote("2")
    server.serving.follow_models()
    assert server.report() == found.model_copy(update={"ended": True})


def test_an_event_that_names_a_model_counts_for_that_one(split, bundles):
    first, second = split.users(10)[1][0], Bundle(bundles[1]).version
    named = [(first, None), (first, second), (first, 2), (None, second), (first, "another"), (None, None)]
    split.send([event(at, 0, user, model=model) for at, (user, model) in enumerate(named)])
    found = split.report()
    assert ([version.events for version in found.versions], found.unassigned_events) == ([1, 3], 2)


def test_one_long_name_of_a_model_is_not_paid_for_by_every_event(split):
    split.send([event("long", model="x" * 50_000), *(event(at, 0, at) for at in range(500))])
    tracemalloc.start()
    try:
        split.sync()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (peak < 10 << 20, split.report().unassigned_events) == (True, 1)


def test_an_export_lacks_the_history_that_another_version_keeps(registry, bundles, tmp_path):
    """It would be the present one, and so tell each row what the user went on to click."""
    registry.publish(renamed(bundles[0], tmp_path / "other", "clicked", "taken"), shadow=True)
    server = Server(registry, tmp_path / "state")
    server.send([event("first", 0, item=3), event("second", 1, item=4, at=1)])
    exported = pq.read_table(export_events(server.store, tmp_path / "feedback").file)
    assert set(exported.column_names) == {*event("any"), "coldrank"}


def test_an_impression_that_is_held_for_its_click_counts_once(split, monkeypatch):
    monkeypatch.setattr("coldrank.live.delays.Feed.window", lambda *_: 60.0)
    split.send([event(at, 0, at) for at in range(10)])
    split.send([{"event_id": 0, "click": 1}])
    split.send([event("later", 0, 1, at=600)])
    assert split.store.head() == 22  # with the ten copies that settled them
    versions = split.report().versions
    assert sum(each.events for each in versions) == 11
    assert sum(each.events * each.outcomes["click"].rate.value for each in versions) == pytest.approx(1)


def twice(bundle, folder, shares):
    """An A/A test."""
    registry = ModelRegistry.create(folder / "models")
    registry.split({str(registry.publish(bundle)): share for share in shares})
    return Server(registry, folder / "state")


@pytest.mark.slow
def test_positives_are_scaled_to_all_the_users(built, tmp_path):
    server = twice(timed_model(built, label=False) / "bundle", tmp_path, (80, 20))
    users, name = server.users(1000), server.serving.version.ranker.version
    taken = [user for user in range(1000) for _ in range(user % 3)]
    server.send([{"event_id": at, "user_id": user, "item_id": 1, "model": name} for at, user in enumerate(taken)])
    for version in server.report().versions:
        rate, share = version.outcomes["positives"].rate, version.share / 100
        assert rate.value == pytest.approx(sum(user % 3 for user in users[version.number]) / share)
        assert rate.low < len(taken) < rate.high


@pytest.mark.slow
def test_each_label_is_an_outcome_and_a_late_value_counts_once(built, tmp_path):
    server = twice(objectives_model(built) / "bundle", tmp_path, (50, 50))
    user = server.users(10)[2][0]
    server.send(
        [event("a", 1, user, watch=30), event("b", 1, user, watch=10), event("c", 0, user), event("d", 0, user)]
    )
    for _ in range(2):
        server.send([{"event_id": "a", "click": 1, "buy": 1, "watch": 50}, {"event_id": "c", "click": 1}])
    outcomes = server.report().versions[1].outcomes
    assert {name: each.rate.value for name, each in outcomes.items()} == {
        "click": 0.75,
        "buy": 0.25,
        "watch": 15,
        "like": 0,
    }


def test_requests_are_summed_over_servers(split, registry, tmp_path):
    second, users = Server(registry, tmp_path / "state"), split.users(12)
    for user in range(12):
        assert split.score(user) == second.score(user)
    assert second.client.post("/score", json={"user": {"user_id": users[2][0]}, "items": 7}).status_code == 422
    second.sync()
    found = [(each.requests, each.failed, each.p50_ms > 0) for each in split.report().versions]
    assert found == [(2 * len(users[1]), 0, True), (2 * len(users[2]), 1, True)]
    assert metric(split.client, "coldrank_version_seconds_count", number="2", role="split") == len(users[2])


def test_a_version_that_cannot_be_loaded_leaves_its_users_to_the_control(registry, bundles, tmp_path):
    registry.split({"1": 1, "2": 99})
    (registry.folder(2) / "pair.onnx").write_bytes(b"half")
    server = Server(registry, tmp_path / "state")
    assert (server.score(5)["model"], list(server.serving.refused)) == (Bundle(bundles[0]).version, [2])


def test_a_new_worker_starts_without_a_shadow_that_it_cannot_load(registry, bundles, tmp_path):
    registry.shadow("2")
    first, record = Serving(registry.path, LOAD, None), tmp_path / "served.json"
    first.served.write(record)

    def load(path):
        if path == first.served.files[2]:
            raise MemoryError
        return LOAD(path)

    second = Serving(registry.path, load, None, record)
    assert (second.version.ranker.version, list(second.refused)) == (Bundle(bundles[0]).version, [2])
    second.follow_models()
    assert (len(second.routing.shadows), second.refused) == (1, {})


def test_a_shadow_that_hangs_or_fails_changes_no_reply(registry, bundles, tmp_path):
    registry.shadow("2")
    server, entered, released = Server(registry, tmp_path / "state"), threading.Event(), threading.Event()
    shadow = server.serving.routing.versions[2]

    def hang(*_):
        entered.set()
        released.wait()
        raise RuntimeError("broken")

    shadow.latest = hang
    try:
        assert server.score(1)["model"] == Bundle(bundles[0]).version
        entered.wait()
        server.send([event("e", 1)])
        assert [server.score(1)["model"] for _ in range(3)] == [Bundle(bundles[0]).version] * 3
    finally:
        released.set()
    eventually(lambda: server.report().versions[1].failed)
    assert [(each.role, each.requests, each.failed, each.skipped) for each in server.report().versions] == [
        ("served", 4, 0, 0),
        ("shadow", 0, 1, 3),
    ]


def test_a_shadow_that_refuses_a_request_does_not_log_its_values(registry, bundles, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("coldrank"), "handlers", [logging.StreamHandler(log := io.StringIO())])
    registry.publish(renamed(bundles[0], tmp_path / "other", "age", "years"), shadow=True)
    server = Server(registry, tmp_path / "state")
    server.score(1, context={"years": "ann@example.com"})
    eventually(lambda: "Shadow version 3" in log.getvalue())
    assert ("years" in log.getvalue(), "ann@" in log.getvalue()) == (True, False)


def test_a_shadow_sees_writes_and_reports_how_far_it_agrees(registry, bundles, tmp_path):
    registry.shadow("2")
    server, best = Server(registry, tmp_path / "state"), []
    for bundle in bundles:
        with LOAD(bundle) as ranker:
            best.append(ranker.score(user={"user_id": 1}, items=list(range(40)), top_k=20).items)
    gone = next(item for item in best[1][:10] if item in best[0][:10])
    server.client.delete(f"/items/{gone}").raise_for_status()
    served, own = ({*[item for item in each if item != gone][:10]} for each in best)
    server.score(1, range(40))
    eventually(lambda: metric(server.client, "coldrank_version_requests_total", role="shadow"))
    assert server.report().versions[1].agreement == len(served & own) / 10
