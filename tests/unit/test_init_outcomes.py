"""Outcomes that `init` could mistake for what the retrieval stage wrote. As features they would leak the label."""

import numpy as np
import pytest
from scipy.special import logit
from test_init_ranking_columns import REQUESTS, drafted, feed, only

FEED, RANDOM = feed(), np.random.default_rng(1)
CLICK, ROWS = FEED["click"], len(FEED["click"])
SELDOM = (CLICK > 0) & (RANDOM.random(ROWS) < 0.08)
MOSTLY_AFTER_A_CLICK = RANDOM.random(ROWS) < 0.05 + 0.3 * CLICK
OUTCOMES = {
    "relevance": RANDOM.binomial(4, 0.3 + 0.25 * CLICK),
    "candidate_contacted": MOSTLY_AFTER_A_CLICK.astype(int),
    "candidate_pctr": logit(FEED["chance_score"]),
    "share_channel": np.where(MOSTLY_AFTER_A_CLICK, RANDOM.choice(["mail", "chat"], ROWS), ""),
    "orderSource": np.where(MOSTLY_AFTER_A_CLICK, RANDOM.choice(["card", "page"], ROWS), "none"),
    "log_seconds": RANDOM.normal(0.8 * CLICK).round(3),
    "time_spent_z": RANDOM.normal(0.8 * CLICK).round(3),
    "nps_score": np.where(SELDOM, (10 * RANDOM.random(ROWS)).round(3).astype(str), ""),
}


def test_no_outcome_becomes_a_feature(tmp_path):
    spec, _ = drafted(tmp_path, only() | OUTCOMES, *REQUESTS)
    assert set(spec.data.ignore) == set(OUTCOMES)


def test_a_column_that_is_named_after_a_label_is_an_outcome(tmp_path):
    log = only("source") | {"wish": MOSTLY_AFTER_A_CLICK.astype(int), "wish_source": OUTCOMES["orderSource"]}
    spec, _ = drafted(tmp_path, log, *REQUESTS, "--label", "wish")
    assert (list(spec.features.candidate), spec.data.ignore) == (["source"], ("wish_source",))


@pytest.mark.parametrize("prefix", ["candidate_", "cand_"])
def test_the_word_candidate_says_nothing_about_who_wrote_a_column(prefix, tmp_path):
    own = {"position": FEED["slot"], "score": np.exp(FEED["x7"]).round(3), "source": FEED["source"]}
    log = only() | {prefix + name: column for name, column in own.items()} | {"relevance": 9 * FEED["recallScore"]}
    spec, _ = drafted(tmp_path, log, *REQUESTS)
    assert spec.data.position == f"{prefix}position"
    assert set(spec.features.candidate) == {f"{prefix}score", f"{prefix}source", "relevance"}
