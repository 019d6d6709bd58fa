"""The learner, with timed features, request ids and feeds of positives."""

import numpy as np
import pytest

from coldrank.bundle.registry import ModelRegistry
from coldrank.events.batch import Events
from coldrank.features.hashing import tuples
from coldrank.features.values import key_of
from coldrank.live.bodies import read_events
from coldrank.request import ScoreRequest
from coldrank_training.examples.replay import Replay
from coldrank_training.online.learner import Learner
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from coldrank_training.online.staleness import LaggingStore, delay_of
from coldrank_training.online.state import LearnerState
from live_support import LATER, Live
from timed_support import feed, timed_model


def started(built, folder, *, label, **settings):
    model = timed_model(built, label=label)
    live, registry = Live(model / "bundle", folder / "state"), ModelRegistry.create(folder / "models")
    registry.publish(model / "bundle")
    return live, Learner(model / "run", live.store, registry, Settings(**{"label_window": 0} | settings))


@pytest.fixture
def taught(monkeypatch):
    """The examples of a learner that publishes nothing."""
    rows, learn = [], OnlineModel.learn
    monkeypatch.setattr(OnlineModel, "learn", lambda model, some, seed: rows.append(some) or learn(model, some, seed))
    monkeypatch.setattr(Learner, "_offer", lambda *_: None)
    return rows


def test_examples_see_the_counters_of_one_delay_earlier_across_rounds(built, tmp_path):
    live, delay = Live(timed_model(built, label=True) / "bundle", tmp_path), 125 * 10**6
    features = live.version.latest()
    events = read_events(live.bundle.spec, {}, feed(300)).with_facts(bot=False)
    events = events.with_columns(features.snapshot.joined(events.columns, len(events)))
    lagging, replay = LaggingStore(features), Replay(features.snapshot, [events])
    for start in range(0, 300, 50):
        part = events.take(slice(start, start + 50))
        seen, lagging = lagging.merged().knowing(part).as_seen(part, delay)
        for at in range(0, 50, 5):
            page = part.take(slice(at, at + 5))
            expected = replay.before(page["time"][0] - delay).completed(page.columns, times=page["time"])
            for name, values in expected.items():
                np.testing.assert_allclose(seen.columns[name][at : at + 5], values, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(("transit", "expected"), [(300, 20 + 300 + 60), (5 * 3600, 20 + 60)])
def test_the_delay_is_that_of_the_write_the_way_and_the_wait(transit, expected):
    events = Events.of({}, np.zeros(5), time=np.arange(5) * 10**7, clock=40.0, arrived=40.0 + transit)
    assert delay_of(events, 60) == expected * 10**6


def test_no_example_has_seen_itself_and_a_late_click_is_only_counted(built, tmp_path, taught):
    live, learner = started(built, tmp_path, label=True, min_events=8)
    rows = [row | {"item_id": f"new {at}"} for at, row in enumerate(feed(200))]
    late = next(row for row in rows if not row["click"])
    for part in (rows[:100], [{"event_id": late["event_id"], "click": 1}, *rows[100:]]):
        live.send(*part)
        assert learner.round()
    examples = Events.stack(taught)
    assert (examples.views.all(), len(set(examples["id"])) == len(examples) > 150) == (True, True)
    assert not examples.columns["trend"][:, 0].any()
    key = np.array([key_of(late["item_id"])])
    np.testing.assert_array_equal(*(f.snapshot.totals("trend", key) for f in (learner.features, live.version.latest())))


def test_negatives_are_drawn_from_the_live_catalog_and_the_users_past(built, tmp_path, taught):
    live, learner = started(built, tmp_path, label=False, label_window=3600)
    live.writer.put("item", [{"item_id": 900}])
    live.writer.delete("item", 3)
    rows = [row | {"item_id": 1000 + at % 2, "tab": at // 30} for at, row in enumerate(feed(400, label=False))]
    live.send(*rows)
    assert learner.round()
    [examples] = taught
    items, users, labels = examples.columns["item_id"][:, 0], examples.columns["user_id"][:, 0], examples["label"]
    assert (set(items[labels]), 900 in items, 3 in items) == ({1000, 1001}, True, False)
    assert not np.isin(examples.columns["clicked"], [1000, 1001]).any()
    own = live.bundle.snapshot.totals("goes_with", users)[:, :6]
    assert (own == items[:, None]).any(axis=1).sum() > 4 * len(set(examples.requests))


def scores(live, user=7):
    live.version.latest()
    return live.version.rank(
        ScoreRequest.of({"user": {"user_id": user}, "context": {"tab": 1}, "items": list(range(150))})
    ).scores


@pytest.mark.slow
@pytest.mark.parametrize("label", [True, False])
def test_it_learns_a_new_taste_and_the_new_version_has_the_same_counters(built, tmp_path, label):
    live, learner = started(built, tmp_path, label=label, learning_rate=0.003)
    rows = feed(6000, label=label)
    for row in rows:
        row |= {"click": int(row["item_id"] < 10)} if label else {"item_id": row["item_id"] % 10}
    live.send(*rows)
    assert learner.round()
    number, bundle = learner.registry.current()
    swapped, quality = Live(bundle.folder.path, live.folder), bundle.card.quality["valid"]
    assert (number, (quality.request_auc if label else quality.ndcg_at_10) > 0.8) == (2, True)
    tops = (np.argsort([-scores(each, user) for user in range(30)])[:, :10] for each in (live, swapped))
    before, after = ((top >= 10).mean() for top in tops)  # the share of the users' top ten that is not to their taste
    assert after < 0.6 * before
    old, new = (each.version.latest().snapshot for each in (live, swapped))
    assert old.newest == new.newest == (LATER + 11_990) * 10**6
    everyone = np.arange(30)
    np.testing.assert_array_equal(old.totals("goes_with", everyone), new.totals("goes_with", everyone))
    np.testing.assert_allclose(
        *(each.completed({"user_id": everyone[:, None]})["activity"] for each in (old, new)), 1e-5
    )


@pytest.mark.parametrize("label", [True, False])
def test_a_deleted_users_timed_rows_leave_the_learners_files(built, tmp_path, taught, label):
    live, learner = started(built, tmp_path, label=label)
    live.send(*(row | {"item_id": at % 160} for at, row in enumerate(feed(400, label=label))))
    assert learner.round()

    def known(user):
        snapshot, own = LearnerState.latest(tmp_path / "models/.learner", "*").snapshot, np.array([[user]])
        keys = {"activity": own, "goes_with": own, "repeats": tuples([own, np.arange(160)[:, None]])}
        return [snapshot.totals(name, each.ravel()).any() for name, each in keys.items()] + [
            user in snapshot.activity.users
        ]

    assert known(7) == [True] * 4
    live.writer.delete("user", 7)
    assert not learner.round()
    assert (known(7), known(14)) == ([False] * 4, [True] * 4)
