"""Values per candidate through a real server."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from candidate_support import candidate_model, impressions, requests_of
from docs_support import run_examples
from live_support import metric
from support import serving

pytestmark = pytest.mark.slow


def test_the_served_model_recovers_most_of_the_planted_effects(built):
    """The gap is from the best model that lacks the values to the true one."""
    log = impressions(300, seed=1)
    with serving(candidate_model(built) / "bundle", "--timeout-ms", 60_000) as client:
        scores = np.concatenate([client.post("/score", json=each).json()["scores"] for each in requests_of(log)])
        refused = client.post("/score", json={"items": {"item_id": [1, 2], "recall_score": [0.5]}})
        assert (refused.status_code, refused.json()["field"]) == (422, "items.recall_score")
        assert client.get("/model").json()["columns"]["candidate"]["source"] == "category"
        client.post("/score", json={"items": {"item_id": [1, 2], "source": ["friends", "unheard of"]}})
        assert metric(client, "coldrank_feature_values_total", feature="recall_score", state="missing") == 2
        assert metric(client, "coldrank_feature_values_total", feature="source", state="unknown") == 1
    for figure in (roc_auc_score, log_loss):
        blind, served, true = (figure(log["click"], each) for each in (log["blind_chance"], scores, log["chance"]))
        assert (served - blind) / (true - blind) > 0.8
    assert scores.mean() == pytest.approx(log["chance"].mean(), rel=0.06)


def test_the_worked_example(tmp_path):
    *_, drafted, _, reply = run_examples("docs/candidates.md", tmp_path, "An example")
    assert "candidate: source, recall_score\n" in drafted
    assert '"items":[8,' in reply
