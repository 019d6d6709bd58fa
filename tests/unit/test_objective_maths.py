"""The losses, metrics and parsers of several labels, against answers that are worked out by hand."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from pydantic import ValidationError
from scipy.special import expit

from coldrank.events.labels import parse_outcome
from coldrank.features.values import BadValue
from coldrank.heads import Head, LabelScale
from coldrank.spec import Data, Spec
from coldrank_export.staged import Staged
from coldrank_training.fitting.calibrate import platt
from coldrank_training.fitting.objectives import Loss
from coldrank_training.fitting.positions import position_buckets
from coldrank_training.metrics import Evaluator

DATA = Data(train="log", label=["click", "buy", "watch"], objectives={"watch": {"kind": "number"}}, position="slot")


def logloss(chance, label):
    return -label * math.log(chance) - (1 - label) * math.log(1 - chance)


def model_of(*heads, position=None):
    model = Staged(heads)
    model.position = position
    return model


def test_a_label_after_a_click_is_learned_as_the_product_on_every_impression():
    logits, labels = torch.tensor([[0.3, -1.0], [2.0, 0.5]]), torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    loss = Loss()(model_of(Head("click"), Head("buy", after=0)), logits, {"label": labels})
    rows = logloss(expit(0.3), 0) + logloss(expit(0.3) * expit(-1), 0) + logloss(expit(2), 1)
    assert float(loss) == pytest.approx((rows + logloss(expit(2) * expit(0.5), 1)) / 2)


def test_a_position_explains_a_click_and_not_the_rankers_score():
    x = {"label": [[1.0], [0.0]], "position": [[1], [0]], "teacher": [[0.9], [0.2]], "shown": [[1.0], [0.0]]}
    model = model_of(Head("click"), position=torch.tensor([[5.0], [-1.0]]))
    loss = Loss()(model, torch.tensor([0.4, 0.1]), {name: torch.tensor(each) for name, each in x.items()})
    assert float(loss) == pytest.approx((logloss(expit(0.4 - 1), 1) + logloss(expit(0.1), 0.2)) / 2)


def test_a_number_is_predicted_in_its_own_unit():
    model = model_of(Head("click"), Head("margin", 0, LabelScale(low=-10, span=50)))
    assert model.predictions(torch.tensor([[0.0, math.log(3)]])).tolist() == [pytest.approx([0.5, 0.5 * 27.5])]


def test_calibration_finds_the_scale_of_a_label_after_a_click():
    random = np.random.default_rng(0)
    logits, clicks = random.normal(size=100_000), random.random(100_000)
    labels = random.random(100_000) < clicks * expit(1.5 * logits - 1)
    assert platt(logits, labels.astype(np.float32), reach=clicks) == pytest.approx((1.5, -1), abs=0.06)


def test_a_numbers_auc_is_the_chance_that_a_unit_of_it_outranks_a_row():
    evaluator = Evaluator(np.array([0.0, 10, 30]), None, lowest=0)
    assert evaluator.auc(np.array([1.0, 3, 2])) == pytest.approx((10 * 2.5 + 30 * 1.5) / (40 * 3), abs=1e-5)


def test_unshown_candidates_count_only_in_recall_against_the_ranker():
    teacher, shown = np.arange(20.0)[::-1], np.arange(20) < 3
    scores = np.r_[0.9, 0.1, 0.2, 0.8, np.full(16, 0.05)]
    quality = Evaluator(np.eye(20)[0], None, 1.0, np.zeros(20, int), shown, teacher)(scores)
    assert (quality.rows, quality.auc, quality.ranker_recall) == (3, 1, 0.5)
    assert quality.calibration == pytest.approx(1.2)


def test_an_empty_further_label_is_zero_and_an_empty_position_is_missing():
    assert parse_outcome(DATA, "buy", pa.array(["1", None, " ", "NA", "false"]))[:, 0].tolist() == [1, 0, 0, 0, 0]
    assert parse_outcome(DATA, "watch", pa.array(["2.5", None]))[:, 0].tolist() == [2.5, 0]
    slots = parse_outcome(DATA, "slot", pa.array([0, 31, 32, 64, 10**9, -1, None]))
    assert position_buckets(slots)[:, 0].tolist() == [0, 31, 32, 36, 62, 63, 63]
    for name, value in (("buy", "2"), ("watch", "long"), ("watch", "1e300")):
        with pytest.raises(BadValue):
            parse_outcome(DATA, name, pa.array([value]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"label": ["a", "a"]}, "must be different columns"),
        ({"label": ["a", "b"], "objectives": {"c": {}}}, "data.objectives.c: is not in data.label"),
        ({"label": ["a", "b"], "objectives": {"a": {"kind": "number"}}}, "the first label is binary"),
        ({"label": ["a", "b", "c"], "objectives": {"b": {"after": "c"}}}, "an earlier binary label, which is a"),
        ({"label": ["a", "item"]}, "is what the model learns to predict"),
        ({"label": "a", "position": "item"}, "is known only after ranking"),
    ],
)
def test_a_spec_with_muddled_labels_is_refused(data, message):
    with pytest.raises(ValidationError, match=message):
        Spec.model_validate({"data": {"train": "log", **data}, "features": {"item": {"item": "category"}}})
