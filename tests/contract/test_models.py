"""The contract that every model meets: train, save, export, serve."""

import numpy as np
import pytest
import torch

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.features.values import take
from coldrank_export.checks import encoded
from coldrank_training.models import MODELS
from coldrank_training.run import Run

pytestmark = pytest.mark.parametrize("model", MODELS)
ASK = {"user": {"user_id": 3}, "context": {"tab": 1}}


@pytest.fixture
def ranker(bundle_of, model):
    with Ranker(bundle_of(model), device="cpu") as ranker:
        yield ranker


def test_it_beats_popularity_and_is_calibrated(run_of, model):
    summary = Run.load(run_of(model)).summary
    assert summary.quality["test"].gauc > summary.popularity["test"].gauc + 0.01
    assert summary.quality["test"].calibration == pytest.approx(1, abs=0.1)


def test_the_bundle_is_as_good_as_the_run(run_of, bundle_of, model):
    trained, exported = Run.load(run_of(model)).summary.quality["test"], Bundle(bundle_of(model)).card.quality["test"]
    assert exported.auc == pytest.approx(trained.auc, abs=1e-3)
    assert exported.logloss == pytest.approx(trained.logloss, abs=1e-3)


def test_served_scores_equal_torchs_on_log_rows(run_of, ranker, model):
    run = Run.load(run_of(model))
    rows = take(run.holdouts["test"].columns, slice(40))
    with torch.no_grad():
        expected = run.model.probabilities(encoded(run.snapshot, rows, 40)).numpy()
    raw = zip(*(rows[name][:, 0].tolist() for name in ("user_id", "tab", "item_id")), strict=True)
    served = [ranker.score(user={"user_id": u}, context={"tab": t}, items=[i]).scores[0] for u, t, i in raw]
    assert served == pytest.approx(expected, abs=2e-3)


def test_a_score_does_not_depend_on_the_other_candidates(ranker):
    ids = [*range(700), "new", 5, 5]
    together = ranker.score(items=ids, **ASK).scores
    assert ranker.score(items=ids[::-1], **ASK).scores[::-1] == pytest.approx(together, abs=1e-6)
    alone = [ranker.score(items=[each], **ASK).scores[0] for each in ids[-6:]]
    assert alone == pytest.approx(together[-6:], abs=1e-6)
    assert len(ranker.score(items=[], **ASK).scores) == 0


def test_a_new_item_is_scored_from_its_other_features(ranker):
    items = {"item_id": ["cheap", "dear"], "price": [2, 300], "genres": [[], []]}
    gaps = [np.subtract(*ranker.score(user={"user_id": user}, items=items).scores) for user in (*range(20), "new")]
    assert np.mean(gaps) > 0.05  # the simulated price effect is negative
