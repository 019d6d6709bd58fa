"""`coldrank init` on a simulated feed: candidate values, the position and several labels, beside outcomes."""

import numpy as np
import pytest
from scipy.special import expit
from test_init import ROLES, kinds, run, write

from coldrank.errors import ColdrankError
from coldrank.spec import Objective

PAGES, SLOTS = 500, 8
REQUESTS = (*ROLES, "--request-id", "page")


def feed():
    random, rows = np.random.default_rng(0), PAGES * SLOTS
    page, slot = np.arange(rows) // SLOTS, np.arange(rows) % SLOTS
    item = np.concatenate([random.choice(80, SLOTS, replace=False) for _ in range(PAGES)])
    score, affinity, source = random.normal(size=rows), random.normal(size=rows), random.integers(3, size=rows)
    chance = expit(0.7 * score + 0.4 * affinity + 0.3 * source - 0.6 * np.log1p(slot) - 0.5)
    click = (random.random(rows) < chance).astype(int)
    cart = click * (random.random(rows) < 0.4)
    return {
        "page": page,
        "user": random.integers(60, size=PAGES)[page],
        "item": item,
        "time": 1_700_000_001 + 700 * page,
        "click": click,
        "device": random.choice(["phone", "desktop"], PAGES)[page],
        "sales_rank": item + 1,
        "slot": slot,
        "recallScore": expit(score).round(4),
        "source": np.array(["friends", "similar", "popular"])[source],
        "x7": affinity.round(3),
        "chance_score": chance.round(4),
        # Outcomes. The last three hardly tell the label, and so are like a retrieval score in their values.
        "cart": cart,
        "buy": cart * (random.random(rows) < 0.5),
        "share": (random.random(rows) < 0.05).astype(int),
        "seconds": (click * random.exponential(30, rows)).round(1),
        "similarity": (click + 0.1 * random.random(rows)).round(3),
        "glance": random.exponential(1 + 0.5 * click).round(2),
        "watch_score": (random.random(rows) ** (1 - 0.3 * click)).round(3),
        "gesture": np.array(["swipe", "hold", "tap"])[(random.random(rows) ** (1 - 0.3 * click) * 3).astype(int)],
    }


OUTCOMES = {"cart", "buy", "share", "seconds", "similarity", "glance", "watch_score", "gesture"}


def drafted(folder, log, *options):
    return run(write(folder / "log.csv", log), folder / "spec.yaml", "--force", *options)


def only(*names):
    return {
        name: column for name, column in feed().items() if name in ("page", "user", "item", "time", "click", *names)
    }


def test_candidate_values_and_the_position_are_told_from_outcomes(tmp_path):
    spec, said = drafted(tmp_path, feed(), *REQUESTS)
    assert kinds(spec, "candidate") == {"recallScore": "number", "source": "category", "x7": "number"}
    assert (spec.data.position, list(spec.columns("context"))) == ("slot", ["device"])
    assert "sales_rank" in spec.features.item
    assert set(spec.data.ignore) == OUTCOMES | {"chance_score"}
    assert "chance_score\n      looks like your ranker's score" in said
    assert "slot\n      seems to be the slot" in said
    assert "position: slot # seems to be" in (tmp_path / "spec.yaml").read_text()
    assert "recallScore, source, x7\n      seems to come from retrieval" in said


def test_a_log_that_shows_no_requests_needs_names_to_go_by(tmp_path):
    log = only("slot", "recallScore", "source", "x7") | {"time": 1_700_000_001 + 7 * np.arange(PAGES * SLOTS)}
    spec, _ = drafted(tmp_path, log, *ROLES, "--ignore", "page")
    assert (list(spec.features.candidate), spec.data.position) == (["recallScore", "source"], "slot")
    assert "x7" in spec.data.ignore


def test_a_position_is_found_under_any_name_and_a_retrieval_rank_is_none(tmp_path):
    slots = feed()["slot"]
    assert drafted(tmp_path, only() | {"n": slots + 1}, *REQUESTS)[0].data.position == "n"
    spec, _ = drafted(tmp_path, only() | {"recall_rank": slots + 1}, *REQUESTS)
    assert (spec.data.position, list(spec.features.candidate)) == (None, ["recall_rank"])


def test_the_options_overrule_the_guesses(tmp_path):
    log = only("slot", "source", "glance", "gesture") | {"tile": feed()["slot"] % 2}
    options = ("--candidate", "glance", "--candidate", "gesture", "--position", "tile", "--ignore", "source")
    spec, _ = drafted(tmp_path, log, *REQUESTS, *options)
    assert kinds(spec, "candidate") == {"glance": "number", "gesture": "category"}
    assert (spec.data.position, set(spec.data.ignore)) == ("tile", {"slot", "source"})


def test_further_labels_get_their_kind_and_the_label_that_they_follow(tmp_path):
    labels = ("cart", "buy", "share", "seconds", "glance")
    log = only(*labels)
    log["buy"] = np.where(log["buy"], "true", "")
    spec, said = drafted(tmp_path, log, *REQUESTS, *(word for name in labels for word in ("--label", name)))
    assert (spec.data.labels, spec.data.ignore) == (("click", *labels), ())
    assert spec.data.objectives == {
        "cart": Objective(after="click"),
        "buy": Objective(after="cart"),
        "seconds": Objective(kind="number", after="click"),
        "glance": Objective(kind="number"),
    }
    assert "buy (binary, only ever after cart), share (binary)" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((*ROLES, "--candidate", "sorce"), "--candidate: 'sorce' .* .did you mean 'source'"),
        ((*ROLES, "--candidate", "source", "--context", "source"), "--candidate: 'source' is no free column"),
        ((*ROLES, "--position", "slop"), "slop"),
        ((*ROLES, "--position", "source"), "column 'source'.*expected a number"),
        ((*ROLES, "--label", "source"), "column 'source'.*expected a number"),
        ((*ROLES, "--label", "click"), "must be different columns"),
        (("--item-id", "item", "--candidate", "source"), "needs data.label"),
    ],
)
def test_a_wrong_option_is_named(options, message, tmp_path):
    with pytest.raises(ColdrankError, match=message):
        drafted(tmp_path, {name: column[:400] for name, column in only("slot", "source").items()}, *options)


def test_a_log_of_positives_gets_neither(tmp_path):
    log = only("slot", "recallScore", "source")
    log = {name: column[log["click"] > 0] for name, column in log.items() if name != "click"}
    spec, _ = drafted(tmp_path, log, *REQUESTS[2:])
    assert (spec.features.candidate, spec.data.position) == ({}, None)
