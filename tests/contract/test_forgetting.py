"""A deleted user's entries in combines, and in counters that join their id with other columns."""

import numpy as np
import pytest
import yaml

from coldrank.bundle.registry import ModelRegistry
from coldrank.events.batch import Events
from coldrank.features.hashing import tuples
from coldrank.features.values import MISSING, take
from coldrank.live.bodies import read_events
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.online.learner import Learner
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from coldrank_training.online.state import LearnerState
from live_support import Live, event
from support import train_quickly, write_small_log

COUNTERS = {
    "by_tab": ["user_id", "tab"],
    "by_place": ["region", "genres", "user_id"],
    "by_item": ["user_id", "item_id"],
}
COMBINES = {"x_tab": ["tab", "user_id"], "x_price": ["user_id", "price"], "x_both": ["user_id", "brand", "genres"]}


def make(folder):
    path = write_small_log(folder, rows=3000, users=20, items=30)
    spec = yaml.safe_load(path.read_text())
    spec["features"]["cross"] = {name: {"counter": columns} for name, columns in COUNTERS.items()}
    spec["features"]["cross"] |= {name: {"combine": columns} for name, columns in COMBINES.items()}
    spec["train"]["epochs"] = 1
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    run = train_quickly(path)
    run.save(folder / "run")
    run.export(folder / "bundle")


def entries(state, columns):
    """How many of these rows' keys each counter and vocabulary has, going by the encoder itself."""
    snapshot, waiting = state.snapshot, state.model["waiting"]
    encoder, nobody = snapshot.encoder, columns | {"user_id": np.full_like(columns["user_id"], MISSING)}
    words = np.setdiff1d(*(encoder.bags["user"].words(each) for each in (columns, nobody)))
    pairs = encoder.crosses.pairs(columns)
    found = {
        "words": np.isin(words, encoder.vocabularies.user.keys),
        "waiting words": np.isin(words, waiting["user"][:, 0]),
        "pairs": np.isin(pairs, encoder.vocabularies.pairs),
        "waiting pairs": np.isin(pairs, waiting["pairs"][:, 0]),
    }
    for name, sources in COUNTERS.items():
        found[name] = snapshot.counts[name].index.find(tuples([columns[source] for source in sources])) >= 0
    return {name: int(each.sum()) for name, each in found.items()}


@pytest.mark.slow
def test_the_learner_forgets_every_entry_of_the_user_and_no_other(built, tmp_path, monkeypatch):
    folder = built("personal", make)
    live, registry = Live(folder / "bundle", tmp_path / "state"), ModelRegistry.create(tmp_path / "models")
    registry.publish(folder / "bundle")
    monkeypatch.setattr(Learner, "_offer", lambda *_: None)
    learner = Learner(folder / "run", live.store, registry, Settings(label_window=0, min_events=8))
    unseen = [{"tab": "new tab", "item": "new item", "brand": "new", "genres": "new"}] * 10
    unseen += [{"tab": "rare tab", "item": "rare item", "brand": "rare", "genres": "rare"}]
    rows = [event(f"{user} {at}", 1, user, at=at, **row) for user in (7, 8) for at, row in enumerate(unseen)]
    live.send(*rows, *(event(at, 1, 9, at=100) for at in range(20)))
    assert learner.round()

    spec = load_spec(folder / "spec.yaml")
    logs = load_dataset(spec, folder).train.read(), read_events(spec, {}, rows)
    logs = [Events.of(live.bundle.snapshot.completed(log.columns), log.labels) for log in logs]
    everyone = Events.stack(logs)
    own, others = (take(everyone.columns, (everyone.columns["user_id"][:, 0] == 7) == is_own) for is_own in (1, 0))
    before = LearnerState.latest(registry.path / ".learner", "*")
    assert all(entries(before, own).values())

    live.writer.delete("user", 7)
    assert not Learner(folder / "run", live.store, registry, Settings(label_window=0)).round()
    after = LearnerState.latest(registry.path / ".learner", "*")
    assert entries(after, own) == dict.fromkeys(entries(before, own), 0)
    assert entries(after, others) == entries(before, others)
    assert not any(7 in rows[:, 1] for rows in (*after.counter_owners.all().values(), *after.model["owners"].values()))
    examples = Events.of(others, np.zeros(len(others["user_id"])))
    np.testing.assert_array_equal(
        *(OnlineModel("cold", each.snapshot.encoder, each.model, 0.1).score(examples) for each in (before, after))
    )
