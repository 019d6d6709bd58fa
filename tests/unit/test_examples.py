"""The rows that training makes of a log: what each may know, the negatives that are drawn, and the losses on them."""

import math

import numpy as np
import pytest
import torch

from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.stamps import SECOND, stamps
from coldrank.features.table import Table
from coldrank.spec import Spec
from coldrank_training.data.timeline import empty_store
from coldrank_training.examples import neighbours
from coldrank_training.examples.examples import delays_within
from coldrank_training.examples.negatives import Draws, Sampler, Window
from coldrank_training.examples.positives import training_rows
from coldrank_training.examples.replay import Replay, as_seen
from coldrank_training.fitting.calibrate import calibration
from coldrank_training.fitting.objectives import loss_within_requests
from coldrank_training.fitting.stream import Window as Rows
from coldrank_training.metrics import Evaluator

DAY = 86_400 * SECOND


def store_of(label="click", items=None):
    features = {
        "user": {"user": "category"},
        "item": {"item": "category", "trend": {"counter": ["item"], "half_lives": ["5000w"]}},
    }
    data = {"train": "log", "user_id": "user", "item_id": "item", "time": "at", "label": label}
    spec = Spec.model_validate({"data": data | ({} if items is None else {"items": "items"}), "features": features})
    return empty_store(spec, Table.empty(), Table(KeyIndex(np.array(items or [], np.int64)), {}))


def events_of(users, items, times, labels=None, **facts):
    columns = {"user": np.array(users, np.int64)[:, None], "item": np.array(items, np.int64)[:, None]}
    return Events.of(columns, np.ones(len(users)) if labels is None else labels, time=np.array(times), **facts)


def views_seen(rows):
    """The half-life is a century, so the first value is log(1 + the views)."""
    return np.rint(np.expm1(rows.columns["trend"][:, 0])).astype(int).tolist()


def views_before(log, items, cuts):
    return [
        int(((log.columns["item"] == item)[:, 0] & (log["time"] < cut)).sum())
        for item, cut in zip(items, cuts, strict=True)
    ]


@pytest.fixture
def log():
    random = np.random.default_rng(0)
    times = np.sort(random.integers(150, size=400)) * SECOND
    return events_of(random.integers(9, size=400), random.integers(6, size=400), times, random.random(400) < 0.3)


@pytest.mark.parametrize("delay", [0, 20 * SECOND])
def test_a_row_sees_the_events_that_had_arrived(log, delay):
    parts = [log.take(slice(at, at + 70)) for at in range(0, 400, 70)]
    rows = as_seen(Replay(store_of(), parts), parts, lambda times: delay, 1).read()
    assert sorted(rows["time"]) == log["time"].tolist()
    assert views_seen(rows) == views_before(log, rows.columns["item"], rows["time"] - delay)


def test_in_large_steps_and_with_mixed_delays_no_row_sees_its_own_time(log):
    rows = as_seen(Replay(store_of(), [log]), [log], lambda at: delays_within(60 * SECOND, at), 57).read()
    seen, most = np.array(views_seen(rows)), np.array(views_before(log, rows.columns["item"], rows["time"]))
    assert (seen <= most).all()
    assert 0.3 < seen.sum() / most.sum() < 0.9


def test_no_row_of_a_request_sees_another_of_its_rows():
    log = events_of([1, 2, 1, 1], [5, 5, 5, 5], np.arange(1, 5) * SECOND, request=[7, 8, 7, 9])
    rows = as_seen(Replay(store_of(), [log]), [log], lambda times: 0, 1).read()
    assert list(zip(rows.requests.tolist(), views_seen(rows), strict=True)) == [(7, 0), (7, 0), (8, 1), (9, 3)]


def test_a_drawn_rows_chance_is_how_often_it_is_drawn():
    """User 1 had taken items 0 to 2, and takes 3 to 8 in the window. Item 20 comes later, and 30 is only listed."""
    users, items = [1, 1, 1, *[2] * 12, *[1] * 6, 2], [0, 1, 2, *[9] * 8, 10, 11, 12, 0, *range(3, 9), 20]
    log = events_of(users, items, [*[5] * 15, *[12] * 6, 50])
    sampler, random = Sampler(store_of(None, items=[30]), log), np.random.default_rng(0)
    drawn = [sampler.draw(log.take(slice(15, 21)), Window(10, 10, 20), Draws(3, 2, 3, 2), random) for _ in range(600)]
    rows = Events.stack(drawn)
    item, kept = rows.columns["item"][:, 0], rows.labels.sum() / (6 * 600)
    assert set(item[rows["label"]]) == set(range(3, 9))
    assert set(item[~rows["label"]]) == {0, 1, 2, 9, 10, 11, 12, 30}
    assert kept == pytest.approx(0.5, abs=0.03)
    for negative in (0, 1, 9, 10, 30):
        assert rows["chance"][item == negative][0] * 0.5 == pytest.approx((item == negative).sum() / 600, abs=0.06)


def test_requests_of_positives_know_only_their_past_and_lead_to_what_came_next():
    random = np.random.default_rng(0)
    log = events_of(
        random.integers(20, size=600), np.arange(600) // 20 + random.integers(9, size=600), np.arange(600) * DAY // 10
    )
    store = store_of(None)
    parts = list(training_rows(Sampler(store, log), log, Replay(store, [log]), 5 * DAY))
    assert len(parts) > 50
    for rows in parts:
        start, items = rows["time"][0], rows.columns["item"][:, 0]
        assert (np.array(views_seen(rows)) <= views_before(log, items, rows["time"])).all()
        assert np.isin(items, log.columns["item"][log["time"] < start + 5 * DAY]).all()
        later = log.take((log["time"] >= start) & (log["time"] < start + 5 * DAY))
        taken = (later.columns["user"] * 1000 + later.columns["item"])[:, 0]
        assert np.isin(rows.columns["user"][:, 0] * 1000 + items, taken).tolist() == rows["label"].tolist()


def test_calibration_undoes_each_rows_own_sampling():
    random = np.random.default_rng(0)
    logits = random.normal(-4, 1, 300_000)
    labels, chances = random.random(len(logits)) < 1 / (1 + np.exp(-logits)), np.where(logits > -4, 0.3, 0.02)
    kept = labels | (random.random(len(logits)) < chances)
    scale, shift = calibration((logits[kept] + 4) / 2, labels[kept], chances[kept])
    assert (scale, shift) == pytest.approx((2, -4), abs=0.08)


def test_ranks_among_drawn_rows_count_the_items_that_each_negative_stands_for():
    # Request 1 has its positives at the ranks 0, 5 and 205. Request 2 has its one at rank 20.
    labels, chances = np.array([1, 0, 1, 0, 1, 0, 1.0]), np.array([1, 1 / 4, 1, 1 / 199, 1, 1 / 20, 1])
    evaluator = Evaluator(labels, None, chances, np.array([1, 1, 1, 1, 1, 2, 2]))
    quality = evaluator(np.array([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]))
    assert quality.recall_at_100 == pytest.approx((2 / 3 + 1) / 2)
    assert quality.ndcg_at_10 == pytest.approx((1 + 1 / math.log2(7)) / (1 + 1 / math.log2(3) + 1 / 2) / 2)


def test_the_loss_within_requests_is_a_softmax_of_each_positive_against_the_negatives():
    logits, labels = torch.tensor([1.0, 0.0, 2.0, -1.0, 5.0, 3.0, 4.0]), torch.tensor([1.0, 0, 1, 0, 1, 0, 0])
    requests = torch.tensor([0, 0, 0, 0, 1, 2, 2])
    others = math.exp(0) + math.exp(-1)
    expected = sum(-math.log(math.exp(each) / (math.exp(each) + others)) for each in (1, 2)) / 7
    assert loss_within_requests(logits, labels, requests).item() == pytest.approx(expected, rel=1e-5)
    assert loss_within_requests(logits - 3 * requests - 2, labels, requests).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("count", [1, 3, 9])
def test_a_request_reaches_a_batch_whole(count):
    requests = np.repeat(np.arange(5), [3, 1, 4, 2, 6])
    marks = torch.tensor(np.diff(requests, prepend=-1), dtype=torch.int32)[:, None]
    batches = Rows(marks, {"new_request": (slice(0, 1), torch.int32)}).batches(count, np.random.default_rng(0))
    assert len(batches) == count
    assert set(np.concatenate(batches)) == set(range(16))
    for rows in batches:
        assert sorted(rows) == np.flatnonzero(np.isin(requests, requests[rows])).tolist() != []


def test_neighbours_are_the_largest_weighted_cosines(monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_PAIRS", 20_000)
    random = np.random.default_rng(0)
    keys = np.stack([random.choice(90, 30, replace=False) for _ in range(80)])
    days, used = -np.sort(random.random((80, 30)) * 60), np.arange(30) < random.integers(31, size=(80, 1))
    found = neighbours.neighbours_of(keys * 7, stamps(days * DAY) * used, 10 * DAY)
    weights = np.zeros((80, 90))
    for user, place in zip(*used.nonzero(), strict=True):
        weights[user, keys[user, place]] = 0.5 ** (-days[user, place] / 20) / math.sqrt(used[user].sum())
    weights /= math.sqrt((weights**2).sum() / used.sum())
    lengths = np.linalg.norm(weights, axis=0) + 3
    similar = weights.T @ weights / np.outer(lengths, lengths) * (1 - np.eye(90))
    assert found.index.keys.tolist() == list(range(0, 630, 7))
    held = found.others >= 0
    assert found.similarities[held] == pytest.approx(np.take_along_axis(similar, found.others, 1)[held], rel=1e-3)
    assert found.similarities == pytest.approx(-np.sort(-similar)[:, : neighbours.KEPT], rel=0.01)
