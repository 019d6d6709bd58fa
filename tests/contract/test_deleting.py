"""Deleted items and users."""

import json
import struct

import numpy as np
import pytest

from coldrank import Ranker
from coldrank.bundle.registry import ModelRegistry
from coldrank.features.values import key_of
from coldrank.live import checkpoints, erasure
from coldrank.live.event_log import events_of, from_bytes
from coldrank.request import ScoreRequest
from coldrank_training.online.learner import Learner
from coldrank_training.online.settings import Settings
from coldrank_training.online.state import LearnerState
from live_support import Live, RedisServer, altered, event, eventually, taste

ITEMS = list(range(50))
AGE, REGION, NOTE = 12345.678, "region of one person", "a private note"


def top(live, items, **more):
    return live.version.rank(ScoreRequest.of({"user": {"user_id": 1}, "items": items, **more}))


@pytest.mark.parametrize("engine", ["native", "onnxruntime", "torch"])
def test_a_deleted_item_is_never_among_the_top_k(bundle_path, tmp_path, engine):
    live = Live(bundle_path, tmp_path, engine=engine)
    order = top(live, ITEMS, top_k=50).items
    for item in order[:3]:
        live.writer.delete("item", item)
    assert (top(live, ITEMS, top_k=2).items, top(live, ITEMS, top_k=50).items) == (order[3:5], order[3:])
    assert top(live, order[:4], top_k=2, bids=[9, 9, 9, 0]).items == order[3:4]
    assert top(live, [{"item_id": order[0], "price": 1}], top_k=1).items == []
    whole = top(live, order[1:4])
    assert (whole.items, (whole.scores > 0).tolist(), whole.unknown_items) == (order[1:4], [False, False, True], 2)
    assert whole.scores[:2].tolist() == [0, 0]
    live.writer.put("item", [{"item_id": order[0]}])
    assert top(live, order[:3], top_k=3).items == order[:1]


def scores(live, user):
    return live.rank(ITEMS, user).scores.tolist()


def person(live, user):
    live.writer.put("user", [{"user_id": user, "age": AGE, "region": REGION}])
    live.send(*(event(f"own {at}", 1, user, at % 20, at, play_time=NOTE) for at in range(60)), *taste(400))


@pytest.mark.slow
def test_deletions_last_through_restarts_learning_and_swaps(run_path, bundle_path, tmp_path):
    live, registry = Live(bundle_path, tmp_path / "state"), ModelRegistry.create(tmp_path / "models")
    registry.publish(bundle_path)
    learner = Learner(run_path, live.store, registry, Settings(label_window=0, min_events=50, learning_rate=0.001))
    person(live, 7)
    assert learner.round()
    live.send(*(event(f"more {at}", 1, 7, at, 500 + at) for at in range(20)))
    assert scores(live, 7) != scores(live, "stranger")
    live.writer.delete("user", 7)
    live.writer.delete("item", 3)
    live.send({"event_id": "more 0", "click": 1}, *taste(2000, "later"))
    live.writer.delete("user", 7)  # `taste` has a few events of this user, who was back
    assert learner.round()
    number, learned = registry.current()
    assert (number > 1, learned.snapshot.origin.position > 1000) == (True, True)
    for each in (live, Live(bundle_path, live.folder), Live(learned.folder.path, live.folder)):
        assert scores(each, 7) == scores(each, "stranger")
        assert top(each, [3, 4], top_k=2).items == [4]
    with Ranker(learned.folder.path) as alone:
        assert alone.score(items=[3, 4], top_k=2).items == [4]

    live.send(*(event(f"{user} again", 1, user, 9, 9000) for user in (7, "stranger")))
    assert (scores(live, 7), live.inputs(7)["user_rate"]) == (scores(live, "stranger"), [1, 1])


def test_a_deletion_leaves_a_counter_by_region_the_same_after_a_restart(bundle_path, tmp_path):
    def by_region(name, text):
        spec = json.loads(text)
        if name == "spec.json":
            spec["features"]["user"]["user_rate"] = {"counter": ["region"]}
        return json.dumps(spec)

    live = Live(altered(bundle_path, tmp_path / "bundle", by_region), tmp_path / "state")
    live.writer.put("user", [{"user_id": user, "region": "north"} for user in ("leaves", "stays")])
    live.send(*(event(at, 1, "leaves") for at in range(50)))
    live.writer.delete("user", "leaves")
    assert (
        Live(tmp_path / "bundle", live.folder).inputs("stays")["user_rate"]
        == live.inputs("stays")["user_rate"]
        == [50, 50]
    )


def contents(store):
    """Everything that the store holds in compressed form."""
    tables = [events_of(batch).to_arrow() for batch in store.batches(0)]
    tables += [from_bytes(store.record(name)) for name in json.loads(store.record("checkpoints"))]
    return b"".join(
        bytes(buffer) for t in tables for c in t.columns for a in c.chunks for buffer in a.buffers() if buffer
    )


def traces(user):
    keys = [struct.pack("<q", key_of(value)) for value in (REGION, user)]
    return [REGION.encode(), NOTE.encode(), str(AGE).encode(), struct.pack("<d", AGE), user.encode(), *keys]


def files_under(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_deleted_users_values_leave_the_states_files(bundle_path, tmp_path, kind, request):
    state = tmp_path / "state"
    if kind == "redis":
        server = RedisServer(state, "--rdbcompression", "no").start()
        request.addfinalizer(server.kill)
    live, user = Live(bundle_path, state if kind == "sqlite" else server.url), "some person"
    person(live, user)
    for start in range(0, 6000, 500):  # so that the person's row moves between pages
        live.writer.put("user", [{"user_id": f"{at}" * 3, "age": at} for at in range(start, start + 500)])
    checkpoints.save(live.version.latest(), live.store)
    replaced = next(live.store.batches(0)).payload[-200:]
    assert all(trace in contents(live.store) + files_under(state) for trace in traces(user))
    assert replaced in files_under(state)
    before = live.rank(ITEMS, "stranger").scores.tolist()

    live.writer.delete("user", user)
    eventually(lambda: not erasure.is_pending(live.store))
    if kind == "redis":
        eventually(
            lambda: not any(server.client.info()[f"aof_rewrite_{state}"] for state in ("in_progress", "scheduled"))
        )
        eventually(lambda: len(list(state.rglob("*.incr.aof"))) == 1)
    assert [trace for trace in traces(user) if trace in contents(live.store)] == []
    assert [trace for trace in (*traces(user)[:-1], replaced) if trace in files_under(state)] == []
    assert Live(bundle_path, live.folder).rank(ITEMS, "stranger").scores.tolist() == before


def test_an_erasure_that_was_cut_short_goes_on_at_the_next_start(bundle_path, tmp_path, monkeypatch):
    live = Live(bundle_path, tmp_path)
    person(live, "some person")
    with monkeypatch.context() as patch:
        patch.setattr(erasure.Eraser, "start", lambda *_, wait: None)
        eventually(lambda: not erasure.is_pending(live.store))
        live.writer.delete("user", "some person")
        assert NOTE.encode() in contents(live.store)
        assert scores(restarted := Live(bundle_path, tmp_path), "some person") == scores(restarted, "stranger")
    Live(bundle_path, tmp_path)
    eventually(lambda: NOTE.encode() not in contents(live.store))


def test_the_learner_forgets_a_user_without_waiting_for_feedback(run_path, bundle_path, tmp_path, monkeypatch):
    live, registry = Live(bundle_path, tmp_path / "state"), ModelRegistry.create(tmp_path / "models")
    registry.publish(bundle_path)
    monkeypatch.setattr(Learner, "_offer", lambda *_: None)
    learner = Learner(run_path, live.store, registry, Settings(label_window=0))
    person(live, 7)
    assert learner.round()

    def known():
        state = LearnerState.latest(registry.path / ".learner", "*")
        snapshot, bag = state.snapshot, state.snapshot.encoder.bags["user"]
        rows = {"user_id": np.array([[7]] * 40 + [[-5]]), "genres": np.array([[key_of(f"g{at}")] for at in range(41)])}
        ids = bag.encode(snapshot.encoder.blank(41) | rows, 41)[0][:, bag.owners == bag.names.index("user_id")]
        own, strangers = state.model["weights"]["fields.users.pooled.table"][ids[[0, -1], 0]]
        counts = [snapshot.counted(side, rows) for side in ("user", "pair")]
        in_files = struct.pack("<d", AGE) in files_under(registry.path / ".learner")
        return [in_files, (own != strangers).any(), counts[0]["user_rate"].any(), counts[1]["user_genre_rate"].any()]

    assert known() == [True] * 4
    live.writer.delete("user", 7)
    assert not learner.round()
    assert known() == [False] * 4
