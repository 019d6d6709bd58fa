"""Clicks that arrive after their impressions, and users who send too much."""

import numpy as np
import pytest

from coldrank.bundle.registry import ModelRegistry
from coldrank.events.batch import Events
from coldrank.live.delays import LONGEST_WINDOW, Feed
from coldrank.live.event_log import events_of
from coldrank.live.store import Batch
from coldrank_training.online import gate
from coldrank_training.online.learner import Learner
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from live_support import Live, event

PAST = -90 * 86_400  # so that the events' times are a clock that may run fast
MINUTE, HOUR = 60, 3600
DELAYS = {
    "constant": lambda random, count: np.full(count, HOUR),
    "exponential": lambda random, count: random.exponential(HOUR / 2, count),
    "long-tailed": lambda random, count: random.lognormal(np.log(10 * MINUTE), 1.5, count),
    "seconds or hours": lambda random, count: random.exponential(np.where(random.random(count) < 0.5, 20, HOUR)),
}


@pytest.mark.parametrize("kind", DELAYS)
def test_no_impression_is_let_go_while_a_tenth_of_the_clicks_are_to_come(kind):
    random, feed, step = np.random.default_rng(0), Feed(), 2 * MINUTE
    shown = np.repeat(np.arange(0, 20 * HOUR, step), 30)  # of those with a click, among 100
    delays = DELAYS[kind](random, len(shown))
    impressions, windows = Events.of({}, np.zeros(100)), []
    for now in range(0, 20 * HOUR, step):
        arriving = (shown + delays > now - step) & (shown + delays <= now)
        feed = (
            feed.at(1e9, now, 100)
            .with_late_clicks(shown[arriving])
            .with_impressions(impressions, Batch(1, 1, 0, b""), True)
        )
        windows.append(window := feed.window(0.3))
        if step < now >= window:
            assert (delays <= window).mean() > 0.9
    assert windows[-1] < 1.3 * np.quantile(delays, 0.98) + step


@pytest.mark.parametrize("click_rate", [0.3, 0.01])
def test_labels_that_come_with_their_impressions_do_not_wait(click_rate):
    """Even if there are far fewer clicks than in the training log."""
    labels = np.arange(1000) < 1000 * click_rate
    feed = Feed().at(1e9, 1).with_impressions(Events.of({}, labels), Batch(1, 1, 0, b""), False)
    assert feed.window(0.3) == 0


def test_a_feed_with_none_of_the_expected_clicks_waits():
    feed = Feed().at(1e9, 1).with_impressions(Events.of({}, np.zeros(1000)), Batch(1, 1, 0, b""), False)
    assert feed.window(0.3) == LONGEST_WINDOW


def lagging(live, minutes, random, rate=0.4, extra=lambda minute: 0):
    """Each minute, 100 impressions of new users and the clicks that are due. Yields after each."""
    due = {}
    for minute in range(minutes):
        users, items = random.integers(1000, 1100, 100).tolist(), random.integers(1200, size=100).tolist()
        rows = [event(f"{minute} {at}", 0, users[at], items[at], PAST + MINUTE * minute) for at in range(100)]
        for row in rows:
            if random.random() < rate:
                due.setdefault(minute + extra(minute) + int(random.integers(3, 9)), []).append(
                    {"event_id": row["event_id"], "click": 1}
                )
        live.send(*rows, *due.pop(minute, []))
        yield minute


def test_counters_keep_the_true_rate_with_no_learner(bundle_path, tmp_path):
    live, rates = Live(bundle_path, tmp_path), []
    for minute in lagging(live, 40, np.random.default_rng(0)):
        clicks, views = live.version.latest().snapshot.totals("user_rate", np.arange(1000, 1100)).sum(axis=0)
        rates += [clicks / views] if minute > 8 else []
    assert np.abs(np.array(rates) - 0.4).max() < 0.06
    assert 2800 <= views <= 3400
    assert 8 * MINUTE <= live.version.label_window <= 10 * MINUTE
    assert Live(bundle_path, tmp_path).inputs(1000) == live.inputs(1000)


@pytest.mark.slow
def test_clicks_that_become_later_are_waited_for(bundle_path, tmp_path):
    live, before = Live(bundle_path, tmp_path), 0
    for minute in lagging(live, 170, np.random.default_rng(0), extra=lambda minute: 45 * (minute >= 50)):
        clicks, views = live.version.latest().snapshot.totals("user_rate", np.arange(1000, 1100)).sum(axis=0)
        assert minute < 10 or clicks / views > 0.37
        before = views if minute == 90 else before
    assert views > before + 1500


def test_a_small_limit_neither_refuses_late_clicks_nor_counts_them_twice(bundle_path, tmp_path):
    live = Live(bundle_path, tmp_path, max_unlearned=300)
    list(lagging(live, 70, np.random.default_rng(0)))
    clicks, views = (
        Live(bundle_path, tmp_path).version.latest().snapshot.totals("user_rate", np.arange(1000, 1100)).sum(axis=0)
    )
    assert (5800 <= views <= 6300, clicks / views) == (True, pytest.approx(0.4, abs=0.02))
    assert next(live.store.batches(0)).start > 3000


def test_a_learner_that_waits_for_clicks_causes_no_refusal(run_path, bundle_path, tmp_path, monkeypatch):
    live, registry = Live(bundle_path, tmp_path / "state", max_unlearned=300), ModelRegistry.create(tmp_path / "m")
    registry.publish(bundle_path)
    monkeypatch.setattr(Learner, "_offer", lambda *_: None)
    learner = Learner(run_path, live.store, registry, Settings(label_window=0, min_events=600))
    assert sum(learner.round() for _ in lagging(live, 35, np.random.default_rng(0))) > 2


def test_a_settled_impression_keeps_its_raw_values(bundle_path, tmp_path):
    live = Live(bundle_path, tmp_path)
    list(lagging(live, 30, np.random.default_rng(0)))
    counted = [events.take(~events["held"]) for events in map(events_of, live.store.batches(0))]
    assert sum(len(each.values["item_id"].drop_null()) for each in counted) == sum(map(len, counted)) > 1500


def test_a_bot_moves_only_its_own_counters(bundle_path, tmp_path):
    live, random = Live(bundle_path, tmp_path), np.random.default_rng(0)
    for start in range(0, 5000, 100):
        users = np.where(random.random(100) < 0.8, 5000, random.integers(300, size=100)).tolist()
        live.send(*(event(start + at, int(user == 5000), user, brand=777) for at, user in enumerate(users)))
    for each in (live, Live(bundle_path, tmp_path)):
        [[clicks, views]] = each.version.latest().snapshot.totals("brand_rate", np.array([777]))
        assert (clicks <= 100, 900 < views - clicks < 1100, each.inputs(5000)["user_rate"][0] > 3900) == (True,) * 3


def test_a_click_reaches_the_history_while_its_impression_is_held(bundle_path, tmp_path):
    live = Live(bundle_path, tmp_path)
    list(lagging(live, 5, np.random.default_rng(0)))
    live.send(event("a", 0, "u", 7, PAST + 5 * MINUTE))
    live.send({"event_id": "a", "click": 1})
    assert (live.inputs("u")["clicked"], live.inputs("u")["user_rate"]) == ([7], [0, 0])
    live.send(event("b", 0, "v", 7, PAST + 48 * HOUR))
    assert live.inputs("u")["user_rate"] == [1, 1]


@pytest.fixture
def spied(run_path, bundle_path, tmp_path, monkeypatch):
    """A server, a learner that publishes nothing, the examples that it learns, and those that it would gate on."""
    live, registry, taught, held = Live(bundle_path, tmp_path / "state"), ModelRegistry.create(tmp_path / "m"), [], []
    registry.publish(bundle_path)
    learn = OnlineModel.learn
    monkeypatch.setattr(OnlineModel, "learn", lambda model, rows, seed: taught.append(rows) or learn(model, rows, seed))
    monkeypatch.setattr(Learner, "_offer", lambda _, rows: held.append(rows))
    return live, Learner(run_path, live.store, registry, Settings(label_window=0, min_events=600)), taught, held


def test_the_learner_learns_and_gates_on_mature_labels(spied):
    live, learner, taught, held = spied
    for _ in lagging(live, 45, np.random.default_rng(0)):
        learner.round()
    assert len(taught) >= 3
    for rows in (*taught, *held):
        assert rows.labels.sum() / rows.views.sum() == pytest.approx(0.4, abs=0.12)
    assert Events.stack(taught).labels.sum() / Events.stack(taught).views.sum() == pytest.approx(0.4, abs=0.03)


def test_a_bot_has_little_weight_in_learning_and_in_the_gate(spied):
    live, learner, taught, held = spied
    random = np.random.default_rng(0)
    for start in range(0, 9000, 3000):
        users = np.where(random.random(3000) < 0.8, 5000, random.integers(300, size=3000)).tolist()
        live.send(
            *(event(start + at, int(user == 5000 or at % 3 == 0), user, 3, start + at) for at, user in enumerate(users))
        )
        assert learner.round()
    for rows in map(Events.stack, (taught, held)):
        assert (rows.columns["user_id"] == 5000).mean() < 0.02
    assert sum(map(len, taught)) + len(held[-1]) > 0.95 * 0.2 * 9000


def test_the_gate_refuses_a_worse_order_within_requests(bundle_path, tmp_path):
    """The candidate knows which of a user's requests get clicks, and so wins on logloss and GAUC."""
    live, random, count = Live(bundle_path, tmp_path), np.random.default_rng(0), 6000
    requests, snapshot = np.arange(count) // 10, live.bundle.snapshot
    columns = snapshot.completed({"user_id": requests[:, None] % 20, "item_id": random.integers(1200, size=(count, 1))})
    current, eager = gate.score_rows(live.bundle, columns, count), random.random(count // 10)[requests] < 0.5
    chances = np.where(eager, 0.6 + 0.4 * current, 0.3 * current)
    facts = {"time": 2**60 + requests, "arrived": 2.0**40, "position": 1}
    held = Events.of(columns, random.random(count) < chances, **facts)
    backwards = np.where(eager, 0.75, 0.12) - 0.01 * current
    assert gate.compare(snapshot.spec, held, chances, live.bundle, live.store, gate.Evidence()).objection is None
    assert (
        "within a request"
        in gate.compare(snapshot.spec, held, backwards, live.bundle, live.store, gate.Evidence()).objection
    )
