"""What a ranked feed does to its own log, on simulated feeds: its slots bias the clicks, and it shows only its best."""

import numpy as np
import pytest
import torch

from coldrank.spec import load_spec
from coldrank_export.checks import encoded
from coldrank_training.data.dataset import load_dataset
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.refit import refit
from feed_support import ITEMS, USERS, served, with_ranker, with_slots, write_feed
from support import serving

pytestmark = pytest.mark.slow


def trained(spec_path):
    """By the default recipe."""
    spec = load_spec(spec_path)
    with Trainer(quiet=True) as trainer:
        recipe = Recipe(spec, load_dataset(spec, spec_path.parent), torch.device("cpu"), trainer)
        return refit(recipe, recipe.train("cold"))


def blind_scores(spec_path):
    """Of a model that is there only to be beaten, and so is not served. [users, items]"""
    run, (users, items) = trained(spec_path), np.indices((USERS, ITEMS)).reshape(2, -1, 1)
    with torch.no_grad():
        scores = run.model.probabilities(encoded(run.snapshot, {"user_id": users, "item_id": items}, len(users)))
    return scores.numpy().reshape(USERS, ITEMS)


def scored(spec_path):
    """The run, with its served scores and the true click rates, both [users, items]."""
    run = trained(spec_path)
    run.export(spec_path.parent / "bundle")
    with serving(spec_path.parent / "bundle") as client:
        replies, true = served(client, range(USERS))
    return run, np.array([reply["scores"] for reply in replies]), true["click"]


def gain(scores, true):
    """The true click rate of each user's top 20."""
    return np.take_along_axis(true, np.argsort(-scores)[:, :20], axis=1).mean()


def test_a_position_takes_the_slots_bias_out_of_the_scores(tmp_path):
    log = with_slots(10_000)
    blind = blind_scores(write_feed(tmp_path / "blind", log, train={"l2": 20, "teacher": "none"}))
    run, scores, true = scored(write_feed(tmp_path / "aware", log, {"position": "slot"}, {"l2": 20}))
    print(f"top 20: blind {gain(blind, true):.3f}, aware {gain(scores, true):.3f}, true {gain(true, true):.3f}")
    assert gain(scores, true) - gain(blind, true) > 0.5 * (gain(true, true) - gain(blind, true))
    later = with_slots(10_000, seed=1)
    calibration = scores[later["user_id"], later["item_id"]].mean() / later["click"].mean()
    print(f"mean score over click rate: {calibration:.3f}")
    assert calibration == pytest.approx(1, abs=0.05)
    assert run.summary.quality["valid"].calibration == pytest.approx(1, abs=1e-3)


def test_the_rankers_scores_teach_the_candidates_that_it_never_showed(tmp_path):
    log, data = with_ranker(800), {"request_id": "page"}
    shown = {name: column[~log["click"].mask] for name, column in log.items()}
    blind = blind_scores(write_feed(tmp_path / "blind", shown, data, {"l2": 20, "teacher": "none"}))
    run, scores, true = scored(write_feed(tmp_path / "taught", log, data, {"l2": 20, "teacher_column": "ranker"}))

    def recall(scores):
        later = with_ranker(500, seed=1)
        pages = scores[later["user_id"], later["item_id"]].reshape(500, -1)  # each in the ranker's order
        return (np.argsort(-pages)[:, :5] < 5).mean()

    print(f"recall: blind {recall(blind):.3f}, taught {recall(scores):.3f}")
    assert recall(scores) > 0.9 > 0.6 > recall(blind)
    quality = run.summary.quality["test"]
    assert quality.ranker_recall == pytest.approx(recall(scores), abs=0.04)
    assert quality.rows == 4 * 80
    assert scores.mean() == pytest.approx(true.mean(), rel=0.2)
