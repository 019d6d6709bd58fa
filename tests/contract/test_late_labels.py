"""Several labels, and positions, in feedback and in the learner."""

import numpy as np
import pytest
from scipy.special import expit, logit

from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import RequestError
from coldrank.events.batch import Events
from coldrank.live.event_log import events_between
from coldrank.live.outcomes import with_late_labels
from coldrank.spec import load_spec
from coldrank_export.offline import score_rows
from coldrank_training.online import gate, remembered
from coldrank_training.online.learner import Learner
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from coldrank_training.run import Run
from feed_support import (
    ITEMS,
    LABELS,
    OBJECTIVES,
    USERS,
    objectives_model,
    truth,
    with_outcomes,
    with_slots,
    write_feed,
)
from live_support import LATER, Live, RedisServer, event
from support import train_quickly


@pytest.fixture
def model(built):
    return objectives_model(built)


@pytest.fixture
def live(model, tmp_path):
    return Live(model / "bundle", tmp_path / "state")


def stored(live):
    features = live.version.latest()
    return Events.stack([features.read(part) for part in events_between(live.store, 0, live.store.head())])


def rows_of(log, start=0):
    names = [name for name in log if name not in ("page", "time")]
    rows = zip(*(log[name].tolist() for name in names), strict=True)
    return [
        {"event_id": start + at, "time": LATER + start + at} | dict(zip(names, row, strict=True))
        for at, row in enumerate(rows)
    ]


def learner_of(model, live, **settings):
    registry = ModelRegistry.create(live.folder.with_name("models"))
    registry.publish(model / "bundle")
    return Learner(model / "run", live.store, registry, Settings(**{"label_window": 0} | settings))


def check_merging(live):
    assert live.send(event("a", 1, watch=3.5), event("b", like="yes"), {"event_id": "b", "watch": 2}) == (2, 1, 0)
    assert live.send({"event_id": "a", "buy": 1}, {"event_id": "b", "click": 1, "watch": 7}) == (0, 2, 0)
    assert live.send({"event_id": "a", "buy": 1}, event("a", 1, watch=3.5), {"event_id": "b", "watch": 5}) == (0, 0, 3)
    assert live.send({"event_id": "a", "watch": 60, "buy": 0}) == (0, 1, 0)
    events = stored(live)
    merged = with_late_labels(events.take(events.views), live.bundle.spec.data, live.store)
    assert np.hstack([merged.columns[name] for name in LABELS[1:]]).tolist() == [[1, 60, 0], [0, 7, 1]]
    assert merged.values["watch"].to_pylist() == ["60", "7"]
    added = (events.columns["watch"] - events.columns["before:watch"]).sum()
    assert (added, events["label"].sum(), events.views.sum()) == (67, 2, 2)


def test_a_late_label_is_merged_into_its_impression_once(live):
    check_merging(live)


@pytest.mark.slow
def test_and_so_it_is_in_redis(model, tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        check_merging(Live(model / "bundle", server.url))


@pytest.mark.parametrize(
    ("row", "field"),
    [
        (event("a", buy="maybe"), r"\[1\].buy"),
        (event("a", watch="long"), r"\[1\].watch"),
        ({"event_id": "a", "item_id": 1}, r"\[1\].click"),
        ({"event_id": "unknown", "buy": 1}, r"\[1\].item_id"),
        (event("\x1ffine"), r"\[1\].event_id"),
    ],
)
def test_a_bad_label_is_named_and_nothing_is_stored(live, row, field):
    with pytest.raises(RequestError, match=field):
        live.send(event("fine", 1, buy=1), row)
    assert live.store.head() == 0


def test_a_held_impression_settles_with_the_labels_that_came_meanwhile(live, monkeypatch):
    for module in ("writer", "settling"):
        monkeypatch.setattr(f"coldrank.live.{module}.window_of", lambda *_: 100)
    live.send(event("a"))
    live.send({"event_id": "a", "click": 1, "buy": 1})
    live.send(event("later", at=1000))
    counted = (events := stored(live)).take(~events["held"])
    assert (counted["id"].tolist(), counted.labels[0], counted.columns["buy"][0, 0]) == (["a"], 1, 1)


def with_a_timed_counter(built):
    def make(folder):
        path = write_feed(folder, with_outcomes(1500), {"label": LABELS, "objectives": OBJECTIVES}, {"epochs": 2})
        document = load_spec(path).model_dump(exclude_defaults=True)
        document["features"]["item"]["trend"] = {"counter": ["item_id"], "half_lives": ["1h"]}
        run = train_quickly(path, spec=type(load_spec(path)).model_validate(document))
        run.save(folder / "run")
        run.export(folder / "bundle")

    return built("timed-objectives", make)


@pytest.mark.slow
@pytest.mark.parametrize("timed", [False, True])
def test_purchases_that_come_rounds_later_are_learned_as_if_they_had_not(built, tmp_path, monkeypatch, timed):
    """From now on every click on an even item ends in a purchase, and none on an odd one."""
    model = with_a_timed_counter(built) if timed else objectives_model(built)
    live, owed = Live(model / "bundle", tmp_path / "state"), []
    learner = learner_of(model, live, learning_rate=0.002)
    monkeypatch.setattr(Learner, "_offer", lambda *_: None)
    monkeypatch.setattr(remembered, "_LEAST", 1000)  # so that some rounds share a table, and others begin one
    for turn in range(14):
        rows = rows_of(with_outcomes(200, seed=10 + turn), 1600 * turn)
        owed.append(
            [{"event_id": row["event_id"], "buy": 1} for row in rows if row["click"] and row["item_id"] % 2 == 0]
        )
        live.send(*(row | {"buy": None} for row in rows), *(owed.pop(0) if turn >= 2 else ()))
        assert learner.round()
    ids = {"user_id": np.arange(ITEMS)[:, None] % USERS, "item_id": np.arange(ITEMS)[:, None]}
    scores = learner.online_model.score(Events.of(learner.features.snapshot.completed(ids), np.zeros(ITEMS)))
    after_a_click = scores[:, 1] / scores[:, 0]
    assert (after_a_click[0::2].mean() > 0.65, after_a_click[1::2].mean() < 0.25) == (True, True)


@pytest.mark.parametrize(
    ("real", "candidate", "late", "objection"),
    [
        ({"like": 1}, {"like": 1}, False, None),
        ({"click": 1}, {"click": 1, "like": 0.8}, False, "its loss on like is worse"),
        ({"click": 1}, {"click": 1, "watch": 0.2}, False, "its loss on watch is worse"),
        ({"buy": None}, {"buy": None}, False, None),
        ({"buy": None}, {"buy": None}, True, "its gain could be chance"),
    ],
)
def test_the_gate_covers_each_label(live, real, candidate, late, objection):
    """A label is moved by so much noise, or with None it is halved, as one that comes late seems to be."""
    random, size = np.random.default_rng(0), 4000
    ids = {"user_id": random.integers(USERS, size=(size, 1)), "item_id": random.integers(ITEMS, size=(size, 1))}
    columns, noise = live.bundle.snapshot.completed(ids), random.normal(size=size)
    served = score_rows(live.bundle, columns, size)

    def moved(changes):
        scores = served.copy()
        for name, spread in changes.items():
            own = scores[:, LABELS.index(name)]
            if spread is None:
                own /= 2
            else:
                own[:] = own * np.exp(spread * noise) if name == "watch" else expit(logit(own) + spread * noise)
        return scores

    labels = (random.random(served.shape) < moved(real)).astype(np.float32)
    labels[:, 2] = served[:, 2] * random.gamma(2, 0.5, size)
    columns |= {name: labels[:, [at]] for at, name in enumerate(LABELS) if at}
    held = Events.of(columns, labels[:, 0], time=2**60 + np.arange(size), arrived=2.0**40, position=10)
    if late:
        live.send(event("a", 1))
        live.send({"event_id": "a", "buy": 1})
    verdict = gate.compare(live.bundle.spec, held, moved(candidate), live.bundle, live.store, gate.Evidence())
    assert verdict.objection == objection
    assert verdict.candidate.objectives.keys() == verdict.current.objectives.keys() == set(LABELS[1:])


@pytest.mark.slow
def test_a_position_explains_clicks_in_feedback_and_stays_out_of_the_scores(built, tmp_path):
    """Slots favour some items for no good reason. Feedback without them teaches the model that bias."""

    def make(folder):
        run = train_quickly(write_feed(folder, with_slots(4000), {"position": "slot"}))
        run.save(folder / "run")
        run.export(folder / "bundle")

    model = built("slots-online", make)
    live, run = Live(model / "bundle", tmp_path / "state"), Run.load(model / "run")
    rows = rows_of(with_slots(3000, seed=1))
    for start in range(0, len(rows), 8000):
        live.send(*rows[start : start + 8000])
    events, fits = stored(live), []
    assert events.columns["slot"][:3, 0].tolist() == [0, 1, 2]
    users, items = np.arange(4000) % USERS, np.random.default_rng(0).integers(ITEMS, size=4000)
    pairs = Events.of(run.snapshot.completed({"user_id": users[:, None], "item_id": items[:, None]}), np.zeros(4000))
    for slots in (events.columns["slot"], np.full((len(events), 1), np.nan, np.float32)):
        online = OnlineModel.of(run, 0.002)
        online.learn(events.with_columns(events.columns | {"slot": slots}), 0)
        fits.append(np.corrcoef(online.score(pairs), truth(users, items)["click"])[0, 1])
    assert fits[0] > fits[1] + 0.05
