"""Bundles: their checks, their integrity and their safety."""

import hashlib
import json
import shutil
import sys

import numpy as np
import onnx
import pytest
import torch

from coldrank import Ranker
from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.folder import writing
from coldrank.engines.session import Session
from coldrank.errors import ExportError, StoreError
from coldrank_export import checks, graphs
from coldrank_training.run import Run

REQUEST = {"user": {"user_id": 3}, "context": {"tab": 2}, "items": [*range(600), "new"]}


def scores(path):
    with Ranker(path, device="cpu") as ranker:
        return ranker.score(**REQUEST).scores


@pytest.fixture
def copy(bundle_path, tmp_path):
    return shutil.copytree(bundle_path, tmp_path / "moved")


def reseal(path, name):
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["files"][name] = hashlib.sha256((path / name).read_bytes()).hexdigest()
    (path / "manifest.json").write_text(json.dumps(manifest))


def test_the_default_is_fp16_with_fp32_scores(bundle_path):
    for stage in ("user", "item", "pair"):
        graph = onnx.load(bundle_path / f"{stage}.onnx").graph
        assert {each.data_type for each in graph.initializer if len(each.dims) == 2} == {onnx.TensorProto.FLOAT16}
        assert "Shape" not in {node.op_type for node in graph.node}  # it would run on the host beside a GPU
    assert graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


@pytest.mark.slow
def test_precisions_agree(bundle_of):
    exact = scores(bundle_of("cold", "fp32"))
    assert 0 < np.abs(scores(bundle_of("cold")) - exact).max() < 2e-3
    assert 0 < np.abs(scores(bundle_of("cold", "int8")) - exact).max() < 0.03


def test_an_int8_score_does_not_depend_on_its_batch(bundle_of):
    with Ranker(bundle_of("cold", "int8"), device="cpu", sub_batch=3) as ranker:
        assert ranker.score(**REQUEST).scores == pytest.approx(scores(bundle_of("cold", "int8")), abs=1e-6)


def test_a_bundle_moves_and_names_no_path(bundle_path, copy):
    np.testing.assert_array_equal(scores(copy), scores(bundle_path))
    files = [path for path in copy.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} <= {".json", ".npy", ".onnx", ".data"}
    assert not any(each in path.read_bytes() for path in files for each in (sys.prefix.encode(), b"coldrank_training"))


def test_large_tables_lie_beside_the_graph(run_path, bundle_path, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_LARGE_TABLE_BYTES", 100)
    Run.load(run_path).export(tmp_path / "a")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert len(list(moved.glob("*.data"))) >= 3
    np.testing.assert_array_equal(scores(moved), scores(bundle_path))


def test_a_binding_gives_what_a_plain_run_gives(bundle_path):
    """The call that the CUDA provider is run through, here on the CPU."""
    bundle = Bundle(bundle_path)
    session = Session(bundle.graph("item"), bundle_path, "cpu")
    inputs = session.typed(bundle.snapshot.encoder.encode(bundle.snapshot.encoder.blank(3), 3))
    for bound, plain in zip(session.run_bound(inputs), session.run(inputs).values(), strict=True):
        np.testing.assert_array_equal(bound, plain)


def test_overflow_that_a_cpu_would_hide_stops_the_export(run_path, copy):
    run, before = Run.load(run_path), Bundle(copy).version
    with torch.no_grad():  # the same function, with one hidden layer a million times larger
        for parameter in (*run.model.first.parameters(), *run.model.rest[1].parameters()):
            parameter *= 1000
        run.model.rest[1].bias *= 1000
        run.model.rest[3].weight /= 1e6
    assert max(parameter.abs().max() for parameter in run.model.first.parameters()) < checks.FP16_LIMIT
    with pytest.raises(ExportError, match="fp16's limit"):
        run.export(copy)
    assert Bundle(copy).version == before


def test_graphs_that_differ_from_torch_only_on_odd_values_are_caught(run_path, bundle_path):
    run = Run.load(run_path)
    with torch.no_grad():
        run.model.fields.items.pooled.table[run.snapshot.encoder.bags["item"].missing_number_rows] += 1
    with pytest.raises(ExportError, match=r"empty (item|user) values"):
        checks.check_requests(run.model, Bundle(bundle_path), run.sample)


@pytest.mark.parametrize("name", ["pair.onnx", "card.json", "catalog/item_hidden.npy"])
def test_damage_is_noticed(copy, name):
    data = bytearray((copy / name).read_bytes())
    data[-1] ^= 1
    (copy / name).write_bytes(data)
    with pytest.raises(StoreError, match=f"{name} is damaged"):
        Bundle(copy)
    (copy / name).unlink()
    with pytest.raises(StoreError, match=f"{name} is missing"):
        Bundle(copy)


def test_another_format_is_named(copy, run_path):
    with pytest.raises(StoreError, match="is a coldrank run, not a bundle"):
        Bundle(run_path)
    (copy / "manifest.json").write_text(
        (copy / "manifest.json").read_text().replace(f'"version": {BUNDLE.version}', '"version": 99')
    )
    with pytest.raises(StoreError, match="format 99"):
        Bundle(copy)


def test_the_card_declares_each_tensors_side_type_and_shape(bundle_path):
    pair = json.loads((bundle_path / "card.json").read_text())["stages"]["pair"]
    assert pair["inputs"]["item_hidden"] == {"side": "item", "type": "float16", "shape": [32]}
    assert pair["inputs"]["user_vector"] == {"side": "user", "type": "float16", "shape": [16]}
    assert pair["inputs"]["pair_values"] == {"side": "pair", "type": "float16", "shape": [3]}
    assert pair["outputs"] == {"pair_scores": {"side": "pair", "type": "float32", "shape": []}}


def test_a_card_that_disagrees_with_a_graph_is_refused(copy):
    card = json.loads((copy / "card.json").read_text())
    card["stages"]["pair"]["inputs"]["item_hidden"]["shape"] = [31]
    (copy / "card.json").write_text(json.dumps(card))
    reseal(copy, "card.json")
    with pytest.raises(StoreError, match=r"pair\.onnx does not have the tensors that card\.json declares"):
        Bundle(copy).graph("pair")


def test_a_pickle_is_never_loaded(copy):
    np.save(copy / "encoder/pairs.npy", np.array([{}], object))
    reseal(copy, "encoder/pairs.npy")
    with pytest.raises(StoreError, match="not a plain array"):
        Bundle(copy)


@pytest.mark.parametrize("how", ["manifest", "link", "graph"])
def test_nothing_outside_the_folder_is_read(copy, tmp_path, how):
    outside = shutil.copy(copy / "card.json", tmp_path / "outside")
    if how == "manifest":
        reseal(copy, "../outside")
    elif how == "link":
        (copy / "card.json").unlink()
        (copy / "card.json").symlink_to(outside)
    else:
        model = onnx.load(copy / "user.onnx")
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../outside")
        (copy / "user.onnx").write_bytes(model.SerializeToString())
        reseal(copy, "user.onnx")
    with pytest.raises(StoreError, match="outside"):
        scores(copy)


def test_a_failed_write_leaves_the_earlier_bundle(copy):
    def fail_halfway():
        with writing(copy, BUNDLE) as draft:
            draft.array("half", np.zeros(3))
            raise KeyboardInterrupt

    before = Bundle(copy).version
    with pytest.raises(KeyboardInterrupt):
        fail_halfway()
    assert Bundle(copy).version == before
    assert list(copy.parent.iterdir()) == [copy]


def test_a_users_own_files_are_never_replaced(copy):
    (copy / "notes.txt").write_text("mine")
    with pytest.raises(StoreError, match=r"notes\.txt"), writing(copy, BUNDLE):
        pass
    assert (copy / "notes.txt").read_text() == "mine"
