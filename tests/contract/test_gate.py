"""What the learner's gate lets through."""

import numpy as np
import pytest
from scipy.special import expit, logit

from coldrank.bundle.registry import ModelRegistry
from coldrank.events.batch import Events
from coldrank.live.delays import Feed
from coldrank.live.store import Batch
from coldrank_export.offline import score_rows
from coldrank_training.online import gate
from coldrank_training.online.learner import Learner
from coldrank_training.online.settings import Settings
from live_support import Live, event

HOUR = 3600


@pytest.fixture
def rounds(bundle_path, tmp_path, monkeypatch):
    """Runs rounds of the gate. `truth` and `candidate` turn the served logits, and some noise, into their own."""
    live, random, size = Live(bundle_path, tmp_path), np.random.default_rng(0), 400
    ids = {"user_id": random.integers(300, size=(size, 1)), "item_id": random.integers(1200, size=(size, 1))}
    columns = live.bundle.snapshot.completed(ids)
    served = logit(score_rows(live.bundle, columns, size))
    monkeypatch.setattr(gate, "score_rows", lambda *_: expit(served))  # the same rows come in every round

    def run(count, truth, candidate, remember=True):
        evidence, passed = gate.Evidence(), []
        for _ in range(count):
            noise = random.normal(size=size)
            labels = random.random(size) < expit(truth(served, noise))
            held = Events.of(columns, labels, time=2**60 + np.arange(size), arrived=2.0**40, position=1)
            scores = expit(candidate(served, noise))
            verdict = gate.compare(live.bundle.spec, held, scores, live.bundle, live.store, evidence)
            evidence = verdict.evidence if remember else evidence
            passed.append(verdict.objection is None)
        return passed

    return run


def test_a_slightly_worse_candidate_hardly_ever_passes(rounds):
    """It has the lower logloss in about a third of these rounds."""
    assert sum(rounds(40, lambda served, _: served, lambda served, noise: served + 0.1 * noise)) == 0


def test_a_small_gain_adds_up_over_rounds(rounds):
    def truth(served, noise):
        return served + 0.15 * noise

    assert sum(rounds(20, truth, truth, remember=False)) <= 2
    assert sum(rounds(40, truth, truth)[20:]) >= 10


def test_a_feed_is_short_until_it_has_been_complete_or_is_a_day_old():
    def after(feed, seconds, rate):
        impressions = Events.of({}, np.arange(1000) < 1000 * rate)
        return feed.at(1e9, seconds).with_impressions(impressions, Batch(1, 1, 0, b""), False).checked(0.3)

    short, complete = after(Feed(), HOUR, 0.15), after(Feed(), HOUR, 0.3)
    feeds = short, after(short, 24 * HOUR, 0.15), after(short, 26 * HOUR, 0.15), after(complete, 2 * HOUR, 0.01)
    assert [feed.is_short(0.3) for feed in feeds] == [True, True, False, False]


@pytest.mark.slow
def test_clicks_that_are_yet_to_start_coming_do_not_lower_the_served_scores(run_path, bundle_path, tmp_path):
    """Four in ten clicks come with their impressions, and the others are on their way. Two items are new."""
    live, registry = Live(bundle_path, tmp_path / "state"), ModelRegistry.create(tmp_path / "models")
    registry.publish(bundle_path)
    random, count, hit, dud = np.random.default_rng(0), 8000, 5001, 5002
    users = random.integers(300, size=count)
    items = np.choose(random.choice(3, count, p=[0.7, 0.1, 0.2]), [random.integers(1200, size=count), hit, dud])
    ids = {"user_id": users[:, None], "item_id": items[:, None]}
    chances = np.select([items == hit, items == dud], [1, 0], score_rows(live.bundle, ids, count))
    prompt = random.random(count) < 0.4 * chances
    live.send(*(event(at, int(prompt[at]), int(users[at]), int(items[at]), at) for at in range(count)))
    assert Learner(run_path, live.store, registry, Settings(label_window=0, learning_rate=0.001)).round()
    number, bundle = registry.current()
    served = score_rows(bundle, Live(bundle.folder.path, live.folder).version.latest().snapshot.completed(ids), count)
    assert (number, served.mean()) == (2, pytest.approx(chances.mean(), rel=0.1))
    assert served[items == hit].mean() > 2 * served[items == dud].mean()
