"""Shards of a catalog, in one process. `tests/e2e/shard_checks.py` has them on Ray."""

import shutil

import numpy as np
import pytest
from test_deltas import Loop, best

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.private import private_bundle
from coldrank.bundle.shard import WHOLE, WITHOUT_TERMS, Shard
from coldrank.cluster.merging import merge
from coldrank.cluster.parts import by_shard
from coldrank.engines.absent import NoEngine
from coldrank.errors import StoreError
from coldrank.features.values import to_keys
from coldrank.request import ScoreRequest
from coldrank.serving import Serving
from coldrank.version import Version
from coldrank_training.online import gate
from live_support import Live
from shard_support import DELETED, EVENTS, FOR_ALL, USER, WRITTEN, sharded_model


@pytest.mark.slow
@pytest.mark.parametrize(("count", "engine"), [(2, "native"), (3, "native"), (3, "onnxruntime")])
def test_the_shards_rankings_merge_into_that_of_one_server(built, tmp_path, count, engine):
    """ONNX Runtime's last digit depends on the size of a batch, so it may order equal items either way."""
    one = Live(bundle := sharded_model(built) / "bundle", tmp_path, engine)
    copies = [private_bundle(bundle, shard=Shard(number, count)) for number in range(count)]
    shards = [Version(Ranker(copy, device="cpu", engine=engine, threads=1), one.store) for copy in copies]

    def compare():
        for version in (one.version, *shards):
            version.latest()
        for options in FOR_ALL:
            request = ScoreRequest.of(USER | {"items": "all"} | options)
            parts, whole = [shard.rank(request) for shard in shards], one.version.rank(request)
            keys = to_keys([each for part in parts for each in part.items])
            merged = merge(parts, keys, one.bundle.snapshot.items.index, request.top_k)
            assert merged.candidates == whole.candidates
            assert engine != "native" or (merged.items, merged.explanation) == (whole.items, whole.explanation)
            np.testing.assert_allclose(merged.predictions, whole.predictions, atol=1e-6)

    compare()
    one.writer.put("item", WRITTEN)
    for key in DELETED:
        one.writer.delete("item", key)
    compare()
    one.send(*EVENTS)
    compare()
    recomputed = [len(version.live.slots.whole()) for version in shards]
    assert (sum(recomputed), min(recomputed) > 0) == (len(one.version.live.slots.whole()), True)


@pytest.mark.slow
def test_shards_follow_a_learners_deltas(run_path, bundle_path, tmp_path, monkeypatch):
    """So does a process without item terms, such as the Kafka consumer."""
    monkeypatch.setattr(gate, "_objection", lambda *_: None)
    loop = Loop(run_path, bundle_path, tmp_path)

    def following(shard, engine="native"):
        def load(path):
            return Ranker(private_bundle(path, shard=shard), engine=engine, threads=1)

        return Serving(loop.registry.path, load, loop.live.store)

    one, *shards = (following(shard) for shard in (WHOLE, Shard(0, 2), Shard(1, 2)))
    consumer = following(WITHOUT_TERMS, lambda _: NoEngine())
    for is_delta in (False, True, True):
        published = loop.round()
        for serving in (one, *shards, consumer):
            serving.follow_models()
            assert (serving.version.ranker.version, bool(published.delta)) == (published.version, is_delta)
        parts, whole = [best(shard.version) for shard in shards], best(one.version)
        keys = to_keys([each for part in parts for each in part.items])
        merged = merge(parts, keys, published.snapshot.items.index, 2000)
        assert (merged.items, merged.scores.tolist()) == (whole.items, whole.scores.tolist())


def test_a_private_copy_has_only_its_shards_terms(bundle_path):
    whole = Bundle(bundle_path).catalog()
    copies = [private_bundle(bundle_path, shard=shard) for shard in (Shard(0, 2), Shard(1, 2), WITHOUT_TERMS)]
    for name, table in whole.items():
        on_disk = [np.load(copy.folder.path / f"catalog/{name}.npy") for copy in copies]
        assert [len(each) for each in on_disk] == [600, 600, 0]
        np.testing.assert_array_equal(np.concatenate(on_disk), table)


def test_a_shard_opens_its_copy_again_when_the_source_is_gone(bundle_path, tmp_path):
    source = shutil.copytree(bundle_path, tmp_path / "bundle")
    first, _ = (private_bundle(source, shard=Shard(number, 2)) for number in (1, 0))
    shutil.rmtree(source)
    assert private_bundle(source, version=first.version, shard=Shard(1, 2)).folder.path == first.folder.path
    with pytest.raises(StoreError, match="does not exist"):
        private_bundle(source, version=first.version, shard=Shard(0, 7))


def test_damaged_terms_are_refused_by_a_shard(bundle_path, tmp_path):
    source = shutil.copytree(bundle_path, tmp_path / "bundle")
    file = next((source / "catalog").iterdir())
    file.write_bytes((whole := file.read_bytes())[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(StoreError, match="checksum"):
        private_bundle(source, shard=Shard(1, 2))


def test_with_more_shards_than_items_some_are_empty(bundle_path):
    with Ranker(private_bundle(bundle_path, shard=Shard(0, 2000)), device="cpu") as ranker:
        ranker.warm_up()
        assert ranker.score(items="all", top_k=3).items == []
    routes = by_shard(np.array([1, 0, 1]), [Shard(number, 4).rows(2) for number in range(4)])
    assert {shard: positions.tolist() for shard, positions in routes.items()} == {1: [1], 3: [0, 2]}
