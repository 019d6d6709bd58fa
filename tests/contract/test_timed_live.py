"""Timed features, request ids and feeds of positives in the live state."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest

from coldrank.errors import RequestError, StoreError
from coldrank.events.batch import Events
from coldrank.features.values import key_of
from coldrank.live import checkpoints, erasure
from coldrank.live.bodies import read_events
from coldrank.live.event_log import events_of, from_bytes
from coldrank.live.features import LiveFeatures
from coldrank.request import ScoreRequest
from coldrank_export.offline import score_rows
from coldrank_training.examples.replay import END, Replay
from live_support import LATER, Live, RedisServer, altered, writable
from timed_support import feed, timed_model

ITEMS = list(range(150))


@pytest.fixture(params=[True, False], ids=["label", "positives"])
def label(request):
    return request.param


@pytest.fixture
def bundle(built, label):
    return timed_model(built, label=label) / "bundle"


@pytest.fixture
def labelled(built):
    return timed_model(built, label=True) / "bundle"


def scores(live, user=7, **more):
    live.version.latest()
    request = {"user": {"user_id": user}, "context": {"tab": 1}, "items": ITEMS, **more}
    return live.version.rank(ScoreRequest.of(request)).scores


def in_writes(live, rows, size):
    for start in range(0, len(rows), size):
        live.send(*rows[start : start + size])


@pytest.mark.parametrize("size", [7, 64, 400])
def test_feedback_in_any_batching_scores_as_a_training_replay(bundle, label, tmp_path, size):
    live, rows = Live(bundle, tmp_path), feed(400, label=label)
    frozen, snapshot = scores(live), live.bundle.snapshot
    in_writes(live, rows, size)
    events = read_events(snapshot.spec, {}, rows)
    replayed = Replay(snapshot, [events.with_columns(snapshot.joined(events.columns, len(events)))]).before(END)
    asked = {"user_id": np.full((150, 1), 7), "tab": np.full((150, 1), 1), "item_id": np.array(ITEMS)[:, None]}
    for moment in (None, LATER + 900):
        columns = replayed.completed(asked, times=moment and moment * 10**6)
        np.testing.assert_allclose(scores(live, time=moment), score_rows(live.bundle, columns, 150), atol=3e-3)
    assert np.abs(scores(live) - frozen).max() > 0.02


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_start_from_a_checkpoint_scores_the_same_once_the_events_are_gone(bundle, label, tmp_path, kind, request):
    state = tmp_path / "state"
    if kind == "redis":
        server = RedisServer(state).start()
        request.addfinalizer(server.kill)
        state = server.url
    live, idle = Live(bundle, state, max_unlearned=100), Live(bundle, state)
    whole = Live(bundle, tmp_path / "whole")
    for each in (live, whole):
        in_writes(each, feed(600, label=label), 50)
    assert next(live.store.batches(0)).start >= 400
    for each in (live, idle, Live(bundle, state)):
        np.testing.assert_allclose(scores(each), scores(whole), atol=1e-5)
    checkpoints.save(live.version.latest(), live.store)
    restarted = Live(bundle, state).version.latest()
    assert restarted.snapshot.newest == restarted.clock == (LATER + 1190) * 10**6


def test_the_clock_moves_for_a_model_that_counts_nothing(labelled, tmp_path):
    live = Live(labelled, tmp_path)
    start = LiveFeatures.of(replace(live.bundle.snapshot, counts={}), {}, live.store)
    live.send(*feed(20))
    live.send(*feed(5, prefix="older", start=-500))
    restarted = LiveFeatures.of(replace(live.bundle.snapshot, counts={}), {}, live.store)
    assert start.caught_up(live.store).snapshot.newest == restarted.snapshot.newest == (LATER + 30) * 10**6


def test_no_event_moves_the_clock_past_the_wall_clock(labelled, tmp_path):
    live, ahead = Live(labelled, tmp_path), feed(1)[0] | {"time": time.time() + 86_400, "click": 0}
    before = time.time()
    live.send(ahead)
    after = time.time()
    live.send({"event_id": ahead["event_id"], "click": 1})
    for features in (live.version.latest(), Live(labelled, tmp_path).version.latest()):
        assert before - 1 <= features.snapshot.newest / 1e6 <= after + 0.001
        assert abs(features.clock - features.snapshot.newest) < 10


def test_held_impressions_move_the_clock_and_not_the_counters(labelled, tmp_path):
    live = Live(labelled, tmp_path)
    in_writes(live, [row | {"click": 0} for row in feed(600)], 200)
    features = live.version.latest()
    assert (features.snapshot.newest, features.clock) == ((LATER + 390) * 10**6, (LATER + 1190) * 10**6)
    np.testing.assert_array_equal(scores(live), scores(live, time=LATER + 1190))


def test_timed_counters_recompute_no_item(labelled, tmp_path):
    live = Live(labelled, tmp_path)
    live.send(*feed(100))
    checkpoints.save(live.version.latest(), live.store)
    assert [each.version.live.used for each in (live, Live(labelled, tmp_path))] == [0, 0]


def checkpointed(store):
    return np.concatenate(
        [
            column[0].values.to_numpy()
            for name in json.loads(store.record("checkpoints"))
            for column in from_bytes(store.record(name)).columns
        ]
    )


def test_a_deleted_user_is_a_stranger_and_leaves_the_checkpoint_and_the_requests(bundle, label, tmp_path):
    live, user = Live(bundle, tmp_path), "some person"
    live.send(*feed(100, label=label), *(row | {"user_id": user} for row in feed(50, label=label, prefix="own")))
    checkpoints.save(live.version.latest(), live.store)
    strangers = scores(live, "stranger")
    assert key_of(user) in checkpointed(live.store)
    assert np.abs(scores(live, user) - strangers).max() > 1e-3
    live.writer.delete("user", user)
    erasure.erase(live.store, live.version.latest)
    assert key_of(user) not in checkpointed(live.store)
    for each in (live, Live(bundle, tmp_path)):
        np.testing.assert_array_equal([scores(each, user), scores(each, "stranger")], [strangers] * 2)
    assert len(np.unique(events_of(next(live.store.batches(0))).requests)) == 20 + 50


def views(live, counter, key):
    """As they had faded by the key's last event."""
    return float(live.version.latest().snapshot.totals(counter, np.array([key_of(key)]))[0, 3:4].view(np.float64)[0])


def test_a_bot_moves_only_its_own_timed_counters(labelled, tmp_path):
    live = Live(labelled, tmp_path)
    live.send(*feed(150))
    in_writes(live, [row | {"user_id": "bot", "item_id": "new", "time": LATER} for row in feed(900, prefix="b")], 300)
    assert (views(live, "trend", "new"), views(live, "activity", "bot")) == (0, 900)


def test_timed_counters_sample_feedback_as_the_training_log_was_sampled(labelled, tmp_path):
    def sampled(name, text):
        document = json.loads(text)
        if name == "spec.json":
            document["data"]["negative_rate"] = 0.25
        return json.dumps(document)

    live = Live(altered(labelled, tmp_path / "bundle", sampled), tmp_path / "state")
    live.send(*(row | {"item_id": "new", "time": LATER, "click": int(at < 200)} for at, row in enumerate(feed(1000))))
    assert views(live, "trend", "new") == pytest.approx(200 + 800 / 4, abs=40)


def test_a_request_is_the_events_of_one_user_with_one_request_id(labelled, tmp_path):
    live, changes = Live(labelled, tmp_path), [{}, {}, {"user_id": 5}, {"page": None}, {"page": None}]
    for row, change in zip(feed(5), changes, strict=True):
        live.send(row | change)
    stored = Events.stack([events_of(batch) for batch in live.store.batches(0)])
    assert (stored.requests[0] == stored.requests[1], len(set(stored.requests))) == (True, 4)
    assert ("page" in stored.values, "page" in stored.columns) == (True, False)
    with pytest.raises(RequestError, match=r"events\[0\]\.page"):
        live.send(feed(1)[0] | {"page": {"a": 1}})


def test_positives_are_never_held_or_upgraded(built, tmp_path):
    live = Live(timed_model(built, label=False) / "bundle", tmp_path)
    rows = feed(500, label=False)
    assert (live.send(*rows), live.send(*rows[:9])) == ((500, 0, 0), (0, 0, 9))
    stored = events_of(next(live.store.batches(0)))
    assert (stored["label"].all(), stored["held"].any(), live.version.label_window) == (True, False, 0)


def test_a_state_of_positives_is_not_one_of_a_label(built, bundle, label, tmp_path):
    Live(bundle, tmp_path).send(*feed(5, label=label))
    message = "about the label 'click', and this model has no label" if label else "every event is a positive"
    with pytest.raises(StoreError, match=message):
        Live(timed_model(built, label=not label) / "bundle", tmp_path)


@pytest.mark.slow
def test_every_worker_has_the_same_timed_features_and_clock(bundle, label, tmp_path):
    alone, rows = Live(bundle, tmp_path / "alone"), feed(300, label=label)
    alone.send(*rows)
    request = {"user": {"user_id": 7}, "context": {"tab": 1}, "items": ITEMS}
    with writable(bundle, tmp_path / "state", "--workers", 2) as client:
        client.headers["connection"] = "close"  # so that either worker may take the next request
        for start in range(0, 300, 30):
            assert client.post("/feedback", json={"events": rows[start : start + 30]}).json()["stored"] == 30
        for _ in range(12):
            np.testing.assert_allclose(client.post("/score", json=request).json()["scores"], scores(alone), atol=1e-3)
