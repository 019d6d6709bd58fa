"""Versions that the learner publishes as deltas."""

import gc
import shutil
from pathlib import Path

import numpy as np
import pytest

from coldrank import Ranker
from coldrank.bundle import private
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import StoreError
from coldrank.events.batch import Events
from coldrank.features.extended import extended, joined
from coldrank.features.index import KeyIndex
from coldrank.live.catalog import LiveCatalog
from coldrank.request import ScoreRequest
from coldrank.serving import Serving
from coldrank_export import graphs
from coldrank_export.writer import write_bundle
from coldrank_training.models import embeddings
from coldrank_training.online import gate
from coldrank_training.online.learner import Learner
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from coldrank_training.run import Run
from live_support import Live, event

ITEMS = [*range(0, 1200, 3), "new 0", "new 1", "new 2", "never seen"]
USERS = [1, 7, "user 2", "stranger"]


class Loop:
    """A learner that publishes after every round, and the writes that it follows."""

    def __init__(self, run, bundle, folder, **settings):
        self.run, self.folder, self.rounds = run, folder, 0
        self.live, self.registry = Live(bundle, folder / "state"), ModelRegistry.create(folder / "models")
        self.registry.publish(bundle)
        self.settings = Settings(**{"label_window": 0, "full_every": 10**6, "learning_rate": 0.003} | settings)
        self.restart()

    def restart(self):
        self.learner = Learner(self.run, self.live.store, self.registry, self.settings)

    def round(self):
        """Each brings a new item, user, brand and pairs, and changes and deletes an item. Returns its version."""
        at, random = self.rounds, np.random.default_rng(self.rounds)
        self.live.writer.put(
            "item", [{"item_id": f"new {at}", "brand": f"brand {at}"}, {"item_id": 3 * at, "price": 99}]
        )
        self.live.writer.delete("item", 300 + 3 * at)
        items, users = random.integers(40 * at, 40 * at + 80, 400).tolist(), random.integers(300, size=400).tolist()
        rows = [event(f"{at} {n}", items[n] % 2, users[n], items[n], 1000 * at + n, tab=n % 4) for n in range(400)]
        for row in rows[::10]:
            row |= {"user_id": f"user {at}", "item_id": f"new {at}", "region": "region 1", "click": 1}
        self.live.send(*rows)
        self.rounds += 1
        assert self.learner.round()
        return Bundle(self.registry.folder(self.registry.numbers()[-1]))

    def full_export(self):
        """Of the learner's weights and features as they are, by the ordinary export."""
        model, snapshot = self.learner.online_model, self.learner.features.snapshot.merged()
        sample = Run.load(self.run).sample.model_copy(update={"item_ids": [1, 2], "items": [{"item_id": 1}]})
        return write_bundle(
            self.folder / "full", model.kind, model.average, snapshot, sample, {}, self.settings.precision
        )

    def serving(self, engine="auto"):
        return Serving(self.registry.path, lambda path: Ranker(path, engine=engine, threads=1), self.live.store)


@pytest.fixture(autouse=True)
def every_candidate_passes(monkeypatch):
    monkeypatch.setattr(gate, "_objection", lambda *_: None)


def scores(version, items=ITEMS):
    """Of a `Ranker` or a `Version`."""
    requests = ({"user": {"user_id": user}, "context": {"tab": 1}, "items": items} for user in USERS)
    return np.array([version.rank(ScoreRequest.of(request)).scores for request in requests])


def best(version):
    return version.rank(ScoreRequest.of({"user": {"user_id": 7}, "items": "all", "top_k": 2000}))


def test_an_extended_index_finds_what_one_of_all_its_keys_finds():
    keys = np.random.default_rng(0).integers(-(2**62), 2**62, 1000)
    index = extended(extended(KeyIndex(keys[:600]), keys[600:700]), keys[700:900])
    expected = [*range(900), *[-1] * 100]
    assert index.find(keys).tolist() == joined(index).find(keys).tolist() == expected


@pytest.mark.slow
def test_a_delta_scores_as_a_full_export_of_the_same_weights(run_path, bundle_path, tmp_path, monkeypatch):
    """On every engine, with and without a state, and on servers that have followed it or start with it."""
    monkeypatch.setattr(graphs, "_LARGE_TABLE_BYTES", 5000)  # so that some tables lie in files of their own
    loop = Loop(run_path, bundle_path, tmp_path, precision="fp32")
    first, followers = loop.round(), [loop.serving(engine) for engine in ("native", "onnxruntime", "torch")]
    before, recomputed, prepared = scores(followers[0].version), [], LiveCatalog._prepared
    for _ in range(2):
        delta = loop.round()
        for serving in followers:
            serving.latest()
            with monkeypatch.context() as patched:
                patched.setattr(
                    LiveCatalog, "_prepared", lambda *each: recomputed.append(len(each[1])) or prepared(*each)
                )
                serving.follow_models()
    assert (first.delta, delta.base.version, bool(delta.tables("item"))) == (None, first.version, True)
    assert followers[0].version.ranker.bundle.base is followers[1].version.ranker.bundle.base
    assert 40 < recomputed[-1] <= 125 < len(delta.delta.learned_items) + 5  # only the items that the last round learned

    full = loop.full_export().folder.path
    expected = scores(Live(full, loop.live.folder).version)
    assert np.abs(expected - before).max() > 0.05
    for serving in (*followers, loop.serving()):
        assert serving.version.ranker.version == delta.version
        np.testing.assert_allclose(scores(serving.version), expected, atol=1e-5)
    assert followers[0].version.ranker.engine.name == "native"
    alone, whole = Ranker(delta.folder.path), Ranker(full)
    np.testing.assert_allclose(scores(alone), scores(whole), atol=1e-5)
    assert dict(zip(best(alone).items, best(alone).scores, strict=True)) == pytest.approx(
        dict(zip(best(whole).items, best(whole).scores, strict=True)), abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["two-tower", "deepfm", "sedeepfm", "din"])
def test_each_kind_of_model_has_deltas(run_of, bundle_path, tmp_path, model):
    """A delta's cached item terms are those of its base, so they show any shared weight that was not frozen."""
    loop = Loop(run_of(model), bundle_path, tmp_path, learning_rate=0.01, precision="fp32")
    base, delta = loop.round(), loop.round()
    items = np.arange(1, 300)
    columns = loop.learner.features.snapshot.completed({"user_id": np.full((299, 1), 7), "item_id": items[:, None]})
    expected = loop.learner.online_model.score(_rows(columns))
    new, old = (
        Ranker(each.folder.path).score(user={"user_id": 7}, items=items.tolist()).scores for each in (delta, base)
    )
    assert delta.delta
    assert np.abs(new - expected).max() < 0.005 < 0.02 < np.abs(old - expected).max()


@pytest.mark.slow
def test_restarts_pruning_rollbacks_and_deletions(run_path, bundle_path, tmp_path):
    loop = Loop(run_path, bundle_path, tmp_path, keep=2)
    registry, base = loop.registry, loop.round()
    loop.round()
    kept = {
        part: {name: each.copy() for name, each in arrays.items()}
        for part, arrays in loop.learner.online_model.state().items()
    }
    loop.restart()
    np.testing.assert_equal(loop.learner.online_model.state(), kept)
    fourth = loop.round()
    weights = {name: each.copy() for name, each in loop.learner.online_model.average.arrays().items()}
    serving = loop.serving()
    fifth = loop.round()
    assert (registry.numbers(), fourth.base.version, fifth.base.version) == ([2, 4, 5], base.version, base.version)
    serving.follow_models()

    assert registry.roll_back() == 4
    serving.follow_models()
    np.testing.assert_array_equal(scores(serving.version), scores(Live(registry.folder(4), loop.live.folder).version))
    assert not loop.learner.round()
    np.testing.assert_equal(loop.learner.online_model.average.arrays(), weights)
    registry.unpin()

    assert [bool(loop.round().delta) for _ in range(2)] == [False, True]
    assert registry.numbers() == [6, 7]
    loop.live.writer.delete("user", 7)
    versions = [loop.round(), loop.round()]
    assert (registry.numbers(), [bool(each.delta) for each in versions]) == ([8, 9], [False, True])
    assert versions[1].snapshot.encoder.bags["user"].knows("user_id", np.array([7, 8])).tolist() == [False, True]
    assert sorted(path.name for path in (registry.path / ".weights").iterdir()) == ["000008", "000009"]


@pytest.mark.slow
def test_a_full_version_follows_after_so_many_events_and_brings_the_shared_weights(run_path, bundle_path, tmp_path):
    loop, shared, learned = Loop(run_path, bundle_path, tmp_path, full_every=1000), [], set()
    for _ in range(4):
        is_delta = bool(loop.round().delta)
        state = loop.learner.online_model.state()
        shared.append((is_delta, float(state["average"]["item_factor.weight"].sum())))
        learned.add(float(state["weights"]["item_factor.weight"].sum()))
    assert [is_delta for is_delta, _ in shared] == [False, True, True, False]
    assert shared[0][1] == shared[1][1] == shared[2][1] != shared[3][1]
    assert len(learned) == 4

    moved = shutil.copytree(loop.registry.folder(3), tmp_path / "elsewhere")
    for refused in (Bundle, Ranker):
        with pytest.raises(StoreError, match="is a delta of version 2, and needs the folder 000002 beside it"):
            refused(moved)
    with pytest.raises(StoreError, match="is a delta"):
        ModelRegistry.create(tmp_path / "other").publish(loop.registry.folder(3))

    # A worker that starts late has only the private copy, which the server's parent process holds.
    ranker = Ranker(loop.registry.folder(3))
    hold, expected = private.Hold(Path(ranker.bundle.folder.path)), scores(ranker)
    del ranker
    gc.collect()
    shutil.rmtree(loop.registry.path)
    np.testing.assert_array_equal(scores(Ranker(hold.path)), expected)


def test_pairs_that_outgrow_their_slots_end_the_deltas(run_path, monkeypatch):
    run = Run.load(run_path)
    pairs, model = len(run.snapshot.encoder.vocabularies.pairs), OnlineModel.of(run, 1e-12)
    size = embeddings.Combines.slot_count(pairs)
    monkeypatch.setattr(embeddings.Combines, "slot_count", staticmethod(lambda count: size << (count > pairs)))
    columns = run.snapshot.completed({"user_id": np.arange(40)[:, None] % 2, "brand": np.full((40, 1), 777)})
    model.freeze()
    model.learn(_rows(columns), 0)
    rebuilt = OnlineModel(model.kind, model.encoder, model.state(), 1e-12)
    slots = [each.average.fields.crosses.combines.slots for each in (model, rebuilt)]
    assert (model.is_frozen, len(slots[0]), slots[0].equal(slots[1])) == (False, 2 * size, True)


def _rows(columns):
    return Events.of(columns, np.arange(len(columns["user_id"])) % 2)
