import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.values import MISSING
from coldrank.spec import Spec
from coldrank_training.fitting.calibrate import platt
from coldrank_training.fitting.distill import recall_of
from coldrank_training.metrics import Evaluator


def slow_gauc(labels, scores, users):
    total = weight = 0
    for user in set(users) - {MISSING}:
        rows = [(label, score) for label, score, who in zip(labels, scores, users, strict=True) if who == user]
        duels = [(p > n) + (p == n) / 2 for lp, p in rows if lp for ln, n in rows if not ln]
        if duels:
            total += len(rows) * sum(duels) / len(duels)
            weight += len(rows)
    return total / weight


@pytest.mark.parametrize("seed", range(5))
def test_gauc_equals_a_count_of_pairs(seed):
    random = np.random.default_rng(seed)
    users = random.integers(40, size=500)
    labels = random.integers(2, size=500).astype(np.float32)
    labels[users < 5], labels[users > 35] = 0, 1  # users of one class
    users[:20], users[20] = MISSING, 99  # anonymous rows, and a user of one row
    scores = (random.integers(6, size=500) + labels) / 8 + 0.1  # many ties
    quality = Evaluator(labels, users)(scores)
    assert quality.gauc == pytest.approx(slow_gauc(labels.tolist(), scores.tolist(), users.tolist()), abs=1e-12)
    assert quality.auc == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert quality.logloss == pytest.approx(log_loss(labels, scores), abs=1e-6)
    assert quality.calibration == pytest.approx(scores.mean() / labels.mean())


def test_auc_stands_in_without_users():
    labels, scores = np.array([1, 0, 1, 0.0]), np.array([0.9, 0.8, 0.7, 0.1])
    assert Evaluator(labels, None)(scores).gauc == 0.75


def test_one_class_is_an_error_and_not_a_nan():
    with pytest.raises(DataError, match="one class"):
        Evaluator(np.ones(3), None)(np.full(3, 0.5))


def test_a_sampled_negative_stands_for_the_dropped_ones():
    sampled = Evaluator(np.array([1, 0.0]), None, negative_rate=0.25)(np.array([0.6, 0.1]))
    whole = Evaluator(np.array([1, 0, 0, 0, 0.0]), None)(np.array([0.6, 0.1, 0.1, 0.1, 0.1]))
    assert (sampled.logloss, sampled.calibration) == pytest.approx((whole.logloss, whole.calibration))


def test_calibration_equals_logistic_regression():
    random = np.random.default_rng(0)
    logits = random.normal(size=20_000) * 3
    labels = (random.random(20_000) < expit(0.4 * logits - 1)).astype(float)
    reference = LogisticRegression(C=1e9).fit(logits[:, None], labels)
    assert platt(logits, labels) == pytest.approx((reference.coef_[0, 0], reference.intercept_[0]), abs=2e-3)
    assert platt(-logits, labels)[0] > 0  # it never reverses a ranking


def test_recall_by_hand():
    teacher = np.array([[5, 4, 3, 2, 1], [1, 2, 3, 4, 5]])
    student = np.array([[5, 1, 4, 3, 2], [1, 2, 5, 4, 3]])
    assert recall_of(teacher, student, top=2, within=3) == 3 / 4


def test_rows_that_kept_every_negative_count_once_for_every_label():
    data = {"train": "log", "label": ["click", "buy"], "negative_rate": 0.25}
    spec = Spec.model_validate({"data": data, "features": {"context": {"tab": "category"}}})
    log = Events.of({"buy": np.array([[1.0], [0], [0], [0]])}, np.array([1, 1, 0, 0]))
    assert [Evaluator.of(log, spec, is_sampled=each).further["buy"].mean for each in (True, False)] == [0.1, 0.25]
