"""Features that are computed offline equal those that are served, and learned from, after the same events."""

import numpy as np
import pytest

from coldrank.bundle.registry import ModelRegistry
from coldrank.events.batch import Events
from coldrank.features.values import MISSING, with_width
from coldrank.live import checkpoints
from coldrank.request import ScoreRequest
from coldrank.spec import load_spec
from coldrank_export.writer import write_bundle
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import StoredLog
from coldrank_training.data.timeline import Timeline
from coldrank_training.online.learner import Learner
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from coldrank_training.run import Run
from live_support import LATER, Live, event

DERIVED = ("clicked", "user_rate", "brand_rate", "user_genre_rate")
COUNT = 600


def served(live, user, item):
    request = ScoreRequest.of({"user": {"user_id": user}, "items": [item]})
    sides = live.version.ranker.inputs(request, live.version.live)
    both = sides["user"] | sides["item"]
    return both | live.version.live.features.snapshot.counted("pair", both)


def present(row):
    return row[row != MISSING].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_through_restarts_checkpoints_and_swaps(seed, spec_path, run_path, bundle_path, tmp_path, monkeypatch):
    """Few users and coarse times, so that equal times lie across writes, restarts and the learner's rounds."""
    random, spec, run = np.random.default_rng(seed), load_spec(spec_path), Run.load(run_path)
    dataset = load_dataset(spec, spec_path.parent)
    users, items, clicks = (random.integers(size, size=COUNT) for size in (8, 40, 2))
    times = np.cumsum(random.random(COUNT) < 0.15)
    columns = run.snapshot.joined({"user_id": users[:, None], "item_id": items[:, None]}, COUNT)
    raw = {name: columns[name] for name in spec.columns()}
    later = Events.of(raw, clicks, time=(LATER + times) * 10**6)
    whole = Timeline.of(spec, StoredLog.of([*dataset.train, later]), dataset.users)
    offline = whole.log.read(len(dataset.train)).columns

    monkeypatch.setattr(checkpoints, "LEAST_WORK", 1)
    taught, learn = [], OnlineModel.learn
    monkeypatch.setattr(OnlineModel, "learn", lambda model, rows, seed: taught.append(rows) or learn(model, rows, seed))
    monkeypatch.setattr(Learner, "_offer", lambda *_: None)
    registry, versions = ModelRegistry.create(tmp_path / "models"), [bundle_path]
    registry.publish(bundle_path)
    live, start, checked = Live(bundle_path, tmp_path / "state"), 0, 0
    while start < COUNT:
        if start == 0 or times[start] != times[start - 1]:
            for at in np.flatnonzero(times == times[start]):
                values, checked = served(live, int(users[at]), int(items[at])), checked + 1
                assert [present(values[name][0]) for name in DERIVED] == [present(offline[n][at]) for n in DERIVED]
        stop = min(start + int(random.integers(1, 12)), COUNT)
        rows = zip(range(start, stop), clicks[start:], users[start:], items[start:], times[start:], strict=False)
        live.send(*(event(*map(int, row)) for row in rows))
        if start // 70 < stop // 70:
            learner = Learner(run_path, live.store, registry, Settings(label_window=0, keep_hours=0))
            assert learner.round(final=True)
            if start // 280 < stop // 280:
                model, snapshot = learner.online_model.average, learner.features.snapshot.merged()
                versions.append(tmp_path / f"version {stop}")
                write_bundle(versions[-1], "cold", model, snapshot, run.sample, {}, "fp32")
                registry.publish(versions[-1])
        if random.random() < 0.2:  # a restart, a swap, or a rollback to before events that have expired
            live = Live(versions[random.integers(len(versions))], tmp_path / "state")
        start = stop

    assert (checked > 50, len(versions), next(live.store.batches(0)).end > 100) == (True, 3, True)
    learned = Events.stack(taught)
    assert len(learned) > 500
    for name in DERIVED:
        width = offline[name].shape[1]
        np.testing.assert_array_equal(with_width(learned.columns[name], width), offline[name][: len(learned)], name)


def test_a_start_reads_only_the_events_after_the_checkpoint(bundle_path, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "LEAST_WORK", 4000)
    live = Live(bundle_path, tmp_path)
    for write in range(50):
        live.send(*(event(f"{write} {at}", at % 2, "u", at, write) for at in range(400)))
    restarted = Live(bundle_path, tmp_path)
    assert restarted.inputs("u")["user_rate"] == [10_000, 20_000]
    assert restarted.version.live.features.work < 4000
    assert restarted.rank(list(range(500))).scores.tolist() == live.rank(list(range(500))).scores.tolist()
