"""What training reads from a ranker's scores and from the slots, on a simulated feed whose true effects are known."""

import numpy as np
import pytest
from scipy.special import expit

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.heads import Head
from coldrank.spec import Spec
from coldrank_training.fitting.positions import position_effects
from coldrank_training.fitting.ranker_scores import ranker_scale

PAGES, RETRIEVED, SHOWN = 10_000, 12, 4
SLOT_EFFECTS = np.array([0.6, 0.1, -0.2, -0.5])
SPEC = Spec.model_validate(
    {
        "data": {"train": "log.csv", "label": "click", "position": "slot"},
        "features": {"context": {"tab": "category"}},
        "train": {"teacher_column": "ranker"},
    }
)
RANDOM = np.random.default_rng(0)
LOGITS = -np.sort(RANDOM.normal(2, 1, (PAGES, RETRIEVED))).ravel()  # each page has its best candidates first
SLOTS = np.arange(len(LOGITS)) % RETRIEVED
VIEWS = SLOTS < SHOWN
CLICKS = VIEWS & (RANDOM.random(len(LOGITS)) < expit(LOGITS + SLOT_EFFECTS[SLOTS % SHOWN]))


def scale_of(scores):
    slots = np.where(VIEWS, SLOTS, np.nan).astype(np.float32)[:, None]
    return ranker_scale(SPEC, Events.of({"slot": slots}, CLICKS, teacher=scores.astype(np.float32), view=VIEWS))


@pytest.mark.parametrize(
    "scores", [expit(LOGITS), 100 + 20 * LOGITS, 500 * np.exp(2 * LOGITS)], ids=["p", "z", "skewed"]
)
def test_scores_on_any_scale_give_the_click_rates_of_unshown_candidates(scores):
    true = expit(LOGITS[~VIEWS, None] + SLOT_EFFECTS).mean(axis=1)
    found = expit(scale_of(scores).logits_of(scores[~VIEWS]))
    assert np.abs(found / true - 1).mean() < 0.12


def test_a_rank_is_refused_as_a_score():
    with pytest.raises(DataError, match="column 'ranker': clicks get rarer as it rises"):
        scale_of(SLOTS + 1)


def test_a_row_without_a_score_gets_none_from_a_constant_ranker():
    assert np.isnan(scale_of(np.full(len(LOGITS), 7)).logits_of(np.array([7, np.nan]))).tolist() == [False, True]


def test_each_label_starts_from_its_own_slot_effects_without_the_rankers_part():
    hides = np.random.default_rng(1).random(VIEWS.sum()) < 0.2
    heads, shares = [Head("click"), Head("hide"), Head("buy", after=0)], np.c_[CLICKS[VIEWS], hides, CLICKS[VIEWS]]
    effects = np.reshape(position_effects(heads, shares, SLOTS[VIEWS], LOGITS[VIEWS]), (-1, 3))[:SHOWN]
    np.testing.assert_allclose(effects, np.c_[SLOT_EFFECTS, np.zeros((SHOWN, 2))], atol=0.07)
