"""The figures of `evaluate` and its baselines, against scikit-learn and plain loops."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.values import MISSING
from coldrank.spec import Spec
from coldrank_training.data.log import StoredLog
from coldrank_training.evaluation.catalog import CatalogEvaluator
from coldrank_training.evaluation.popularity import (
    activity_of,
    click_rates,
    recent_clicks,
    recent_clicks_before,
    with_click_rates,
)
from coldrank_training.metrics import Evaluator

DATA = {"train": "log.csv", "label": "click", "user_id": "user", "item_id": "item", "time": "time"}
SPEC = Spec.model_validate({"data": DATA, "features": {"item": {"item": "category"}}})
USERS, ITEMS = 60, 400
CATALOG = KeyIndex(np.random.default_rng(0).permutation(ITEMS))


def events(users, items, labels, times):
    return Events.of({"user": np.c_[users], "item": np.c_[items]}, np.array(labels), time=np.array(times))


def random_log(seed, start=0, rows=1500):
    random = np.random.default_rng(seed)
    items, times = (ITEMS * random.random(rows) ** 3).astype(int), start + random.integers(30_000, size=rows)
    return events(random.integers(USERS, size=rows), items, random.random(rows) < 0.3, times)


def evaluator_of(log, catalog, known, *more):
    return CatalogEvaluator.of(SPEC, StoredLog.of([log]), catalog, known, *more)


def measured(evaluator, score):
    """`score(user)` gives the catalog's scores."""
    return evaluator.measure(map(score, evaluator.firsts.columns["user"][:, 0]))


def request_auc(labels, scores, requests):
    return Evaluator(labels, None, requests=requests)(scores / 1000).request_auc


def test_request_auc_is_the_mean_over_the_requests_with_both_classes():
    random = np.random.default_rng(0)
    labels, scores, requests = random.random(900) < 0.2, random.integers(5, size=900), random.integers(150, size=900)
    own = [requests == request for request in range(150)]
    aucs = [roc_auc_score(labels[rows], scores[rows]) for rows in own if len(set(labels[rows])) == 2]
    assert request_auc(labels, scores, requests) == pytest.approx(np.mean(aucs))
    assert request_auc(labels, requests + 0.1 * ~labels, requests) == 0
    assert request_auc(labels, scores, np.arange(900)) is None


def test_recall_and_ndcg_of_each_known_user(monkeypatch):
    monkeypatch.setattr(StoredLog, "part_rows", 400)
    log, known = random_log(1), np.arange(10, USERS)
    users, items = log.columns["user"][:, 0], log.columns["item"][:, 0]
    scores = np.random.default_rng(2).random((USERS, ITEMS)) - CATALOG.keys / ITEMS
    evaluator = evaluator_of(log, CATALOG, known)
    quality, ranked = measured(evaluator, lambda user: scores[user]), evaluator.firsts.columns["user"][:, 0]
    assert sorted(ranked) == sorted(set(users[log["label"]]) & set(known))
    assert (np.diff(evaluator.firsts.times) >= 0).all()
    for user, time, recall, ndcg in zip(ranked, evaluator.firsts.times, quality.recalls, quality.ndcgs, strict=True):
        chosen = set(items[(users == user) & log["label"]])
        assert time == log.times[users == user].min()
        assert recall == len(chosen & set(CATALOG.keys[np.argsort(-scores[user])[:100]])) / len(chosen)
        assert ndcg == pytest.approx(ndcg_score([np.isin(CATALOG.keys, list(chosen))], [scores[user]], k=10))
    assert quality.ndcgs.any()


def test_an_item_outside_the_catalog_is_a_miss_and_strangers_are_left_out():
    log = events([1, 1, 1, 1, 2, MISSING, 3], [7, 7, 900, 901, 7, 7, 7], [1, 1, 1, 1, 1, 1, 0], range(7))
    catalog = KeyIndex(np.array([8, 7]))
    quality = measured(evaluator_of(log, catalog, np.array([1, 3])), lambda user: np.zeros(2))
    second = 1 / np.log2(3)
    assert quality.means() == pytest.approx({"recall_at_100": 1 / 3, "ndcg_at_10": second / (1 + second + 0.5)})
    assert measured(evaluator_of(log, catalog, np.array([3])), np.zeros).means() == {}


def test_many_users_are_a_fixed_sample():
    first, again = (evaluator_of(random_log(1), CATALOG, np.arange(USERS), 25 * ITEMS) for _ in "ab")
    assert (len(first), first.candidates) == (25, USERS)
    assert first.firsts.columns["user"].tolist() == again.firsts.columns["user"].tolist()


def test_a_bad_model_fails_beside_popularity_and_a_good_one_does_not():
    activity, log = activity_of(SPEC, StoredLog.of([random_log(0)])), random_log(1, start=30_000)
    evaluator, recent = evaluator_of(log, CATALOG, activity.users), recent_clicks(activity, CATALOG)
    users, items = log.columns["user"][:, 0], log.columns["item"][:, 0]
    popular, bad = measured(evaluator, lambda user: recent), measured(evaluator, lambda user: -recent)
    best = measured(evaluator, lambda user: 1.0 * np.isin(CATALOG.keys, items[(users == user) & log["label"]]))
    assert best.means() == pytest.approx({"recall_at_100": 1, "ndcg_at_10": 1})
    assert best.warning(popular) is None
    assert "worse than popularity" in bad.warning(popular)


def test_the_baselines_count_the_training_log_and_what_was_fed_in_time(monkeypatch):
    monkeypatch.setattr(StoredLog, "part_rows", 400)
    trained, later = random_log(0), random_log(1, start=30_000, rows=300)
    activity, fed = activity_of(SPEC, StoredLog.of([trained])), later.take(np.argsort(later.times))
    both = Events.stack([trained, later])
    items, labels, times = both.columns["item"][:, 0], both["label"], both.times

    def rate(item, until):
        own = (items == item) & ((times < 30_000) | (times < until))
        return (labels[own].sum() + 20 * trained["label"].mean()) / (own.sum() + 20)

    def faded(rows):
        weights = labels[rows] * 0.5 ** ((times[rows].max() - times[rows]) / activity.period.half_life)
        return np.bincount(items[rows], weights, ITEMS)[CATALOG.keys]

    rows = list(zip(later.columns["item"][:, 0], later.times, strict=True))
    assert click_rates(SPEC, activity, later) == pytest.approx([rate(item, 0) for item, _ in rows])
    assert click_rates(SPEC, activity, later, fed, 500) == pytest.approx([rate(item, at - 500) for item, at in rows])
    parts = StoredLog.of([fed])
    monkeypatch.setattr(StoredLog, "part_rows", 70)
    streamed = np.concatenate([part["baseline"] for part in with_click_rates(SPEC, activity, parts, parts, 500)])
    assert streamed == pytest.approx(click_rates(SPEC, activity, fed, fed, 500))
    assert activity.period.half_life == pytest.approx(1000, rel=0.1)
    assert recent_clicks(activity, CATALOG) == pytest.approx(faded(slice(len(trained))), abs=1e-6)
    moments = np.array([30_000, 41_000, 41_000, 60_000])
    for moment, recent in zip(moments, recent_clicks_before(SPEC, activity, CATALOG, parts, moments), strict=True):
        assert recent == pytest.approx(faded(times < moment), abs=1e-6)
