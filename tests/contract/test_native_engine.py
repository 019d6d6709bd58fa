"""The native engine on real bundles. ONNX Runtime, on the same bundle, gives the independent answer."""

import copy
import json
import shutil
import subprocess
import sys

import numpy as np
import orjson
import pytest
import torch

from coldrank import Ranker
from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.card import TOLERANCE
from coldrank.bundle.folder import Draft
from coldrank.engines.native.choice import top_overlap
from coldrank.errors import DeviceError, StoreError
from coldrank.native.library import paths
from coldrank.request import ScoreRequest
from coldrank_export.checks import cases
from coldrank_export.writer import write_bundle
from coldrank_training.models.cold import Cold
from coldrank_training.run import Run
from live_support import altered, log_lines
from support import coldrank, serving

REQUEST = {"user": {"user_id": 3}, "context": {"tab": 2}, "items": [*range(600), "new"]}
WITHOUT_THE_CORE = [
    sys.executable,
    "-c",
    "from coldrank.native import build; build.library_path = lambda: build.SOURCES / 'core.h'\n"
    "from coldrank.cli import main; main()",
]


def scores(bundle, **options):
    with Ranker(bundle, device="cpu", **options) as ranker:
        return ranker.score(**REQUEST).scores


@pytest.fixture(scope="module")
def wide(built, run_path):
    """`wide(gain)` is a bundle whose layers are large enough for integers. `gain` magnifies their rounding errors."""

    def export(path, gain):
        run = Run.load(run_path)
        snapshot = copy.copy(run.snapshot)
        snapshot.encoder.spec = snapshot.spec.with_settings("model", hidden=(96, 48))
        torch.manual_seed(0)
        model = Cold(snapshot.encoder).requires_grad_(False)
        for pooled in model.pooled():
            pooled.table.normal_(0, 0.3)
        model.rest[-1].weight *= gain
        write_bundle(path, "cold", model, snapshot, run.sample, {})

    return lambda gain: built(f"wide-{gain}", lambda path: export(path, gain))


@pytest.mark.parametrize("model", ["cold", "two-tower", "deepfm", "dnn", "lr", "fm"])
def test_a_model_gets_a_plan_that_scores_as_its_graph_does(bundle_of, model):
    bundle = Bundle(bundle_of(model))
    assert list(bundle.plan().outputs) == ["pair_scores"]
    with Ranker(bundle, device="cpu") as native, Ranker(bundle, device="cpu", engine="onnxruntime") as graphs:
        assert (native.engine.name, graphs.engine.name) == ("native", "onnxruntime")
        for _, user, context, items in cases(bundle.spec, bundle.sample()):
            ours, theirs = (each.score(user=user, context=context, items=items).scores for each in (native, graphs))
            assert ours == pytest.approx(theirs, abs=5e-5)  # only ONNX Runtime rounds the pair's values to fp16


@pytest.mark.parametrize("model", ["sedeepfm", "din"])
def test_other_models_stay_on_onnx_runtime_and_say_why(bundle_of, model):
    with Ranker(bundle_of(model), engine="native") as ranker:
        assert (ranker.bundle.plan(), ranker.engine.name, ranker.engine.native_path) == (None, "onnxruntime", None)
        assert "cannot use the native engine" in ranker.engine.note


@pytest.mark.parametrize("precision", ["fp16", "fp32", "int8"])
def test_a_bundle_that_has_no_plan_gets_the_native_engine_too(bundle_of, precision, tmp_path):
    planned, older = bundle_of("cold", precision), tmp_path / "older"
    shutil.copytree(planned, older, ignore=shutil.ignore_patterns("plan.json"))
    Draft(older, BUNDLE).seal()
    with Ranker(older, device="cpu") as ranker:
        assert (ranker.bundle.plan(), ranker.engine.name) == (None, "native")
        np.testing.assert_array_equal(ranker.score(**REQUEST).scores, scores(planned))
    assert scores(older) == pytest.approx(scores(older, engine="onnxruntime"), abs=TOLERANCE[precision] / 4)


def test_the_default_path_is_the_fastest_that_is_close_enough(wide):
    if not (fastest := paths()[0]).endswith("int8"):
        pytest.skip("this CPU's fastest path is not an 8-bit one")
    with Ranker(wide(0.2), device="cpu") as calm, Ranker(wide(60), device="cpu") as touchy:
        assert calm.engine.native_path == fastest
        assert touchy.engine.native_path != fastest
        for ranker in (calm, touchy):
            exact = scores(ranker.bundle, engine="onnxruntime")
            assert ranker.score(**REQUEST).scores == pytest.approx(exact, abs=TOLERANCE["fp16"] / 2)
    assert np.abs(scores(wide(60), native_path=fastest) - exact).max() > TOLERANCE["fp16"] / 2


def test_overlap_counts_ties_and_misses():
    exact = np.array([[*range(18), 30, 30], [0] * 20], float)
    assert top_overlap(exact, exact[:, ::-1]) == 0.5
    assert top_overlap(exact, exact + np.eye(2, 20) * 99) == 0.75


def test_a_path_can_be_asked_for_by_name_or_by_a_word(wide):
    for wanted, expected in [*zip(paths(), paths(), strict=True), ("portable", "portable-fp32")]:
        with Ranker(wide(0.2), device="cpu", native_path=wanted) as ranker:
            assert ranker.engine.native_path == expected
    with Ranker(wide(0.2), device="cpu", native_path="FP32") as ranker:
        assert ranker.engine.native_path == next(path for path in paths() if path.endswith("fp32"))
    with pytest.raises(DeviceError, match=r"abacus is none of this CPU's paths.*portable-fp32"):
        Ranker(wide(0.2), device="cpu", native_path="abacus")
    with pytest.raises(DeviceError, match="runs on the CPU"):
        Ranker(wide(0.2), engine="native", device="cuda")


def with_plan(bundle, path, change):
    def rewrite(name, text):
        if name != "plan.json":
            return text
        change(plan := json.loads(text))
        return json.dumps(plan)

    return altered(bundle, path, rewrite)


def step(plan, operation):
    return next(each for each in plan["steps"] if each["operation"] == operation)


@pytest.mark.parametrize(
    "damage",
    [
        lambda plan: plan.update(version=2),
        lambda plan: plan.update(outputs={}),
        lambda plan: plan.update(outputs={"pair_scores": 999}),
        lambda plan: plan["steps"].reverse(),
        lambda plan: step(plan, "dense").update(source=2**31 - 1),
        lambda plan: step(plan, "dense").update(weights="absent"),
        lambda plan: step(plan, "dense").update(weights=step(plan, "lookup")["slots"]),
        lambda plan: step(plan, "lookup").update(width=10**6),
        lambda plan: step(plan, "lookup").update(slots=step(plan, "lookup")["table"]),
        lambda plan: step(plan, "read").update(tensor="item_codes"),
        lambda plan: step(plan, "overlap")["item"].update(count=10**6),
        lambda plan: step(plan, "columns")["moves"].append([0, 0, 10**6, 1]),
    ],
)
def test_a_damaged_plan_is_an_error(bundle_path, tmp_path, damage):
    with pytest.raises(StoreError, match="damaged"):
        Ranker(with_plan(bundle_path, tmp_path / "bundle", damage), device="cpu")


def test_a_plan_that_runs_and_gives_other_scores_is_not_used(bundle_path, tmp_path):
    bundle = with_plan(bundle_path, tmp_path / "bundle", lambda plan: step(plan, "sigmoid").update(operation="abs"))
    with Ranker(bundle, device="cpu") as ranker:
        assert ranker.engine.name == "onnxruntime"
        assert "does not give the scores" in ranker.engine.note


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("catalog/item_hidden", lambda array: array[:100]),
        ("catalog/item_codes", lambda array: array[:, :1]),
        ("items/index.slots", lambda array: array[:10]),
        ("items/index.slots", lambda array: array * 0 + 10**9),
    ],
)
def test_a_damaged_array_is_an_error(bundle_path, tmp_path, name, damage):
    bundle = shutil.copytree(bundle_path, tmp_path / "bundle")
    np.save(bundle / f"{name}.npy", damage(np.load(bundle / f"{name}.npy")))
    Draft(bundle, BUNDLE).seal()
    with pytest.raises(StoreError, match="damaged"):
        scores(bundle)


def test_ids_that_the_core_reads_give_the_reply_that_a_list_gives(bundle_path):
    with Ranker(bundle_path, device="cpu") as ranker:
        for more in ({}, {"top_k": 7}, {"top_k": 3, "bids": [1, 0, 9, 2, 2]}):
            request = REQUEST | {"items": [5, "5", "new", -(10**12), 2**64 - 1]} | more
            parsed, listed = ScoreRequest.parse(orjson.dumps(request)), ScoreRequest.of(request)
            assert not isinstance(parsed.items, list)
            replies = [
                orjson.dumps(ranker.rank(each).reply(), option=orjson.OPT_SERIALIZE_NUMPY) for each in (parsed, listed)
            ]
            assert replies[0] == replies[1]


@pytest.mark.slow
def test_the_server_and_doctor_name_the_path(bundle_path):
    with serving(bundle_path, "--device", "cpu", "--drain-s", 0) as http:
        served = http.get("/model").json()
        assert (served["engine"], served["note"]) == ("native", "")
        assert served["native_path"] in paths()
        assert f"engine native, path {served['native_path']}" in http.log()
    forced = coldrank("doctor", bundle_path, "--device", "cpu", env={"COLDRANK_NATIVE_PATH": "portable"}).stdout
    assert "engine native, path portable-fp32" in forced
    with pytest.raises(DeviceError, match="none of this CPU's paths"):
        Ranker(bundle_path, engine="onnxruntime", native_path="nonsense")
    said = coldrank("doctor", bundle_path, "--device", "cpu").stdout
    assert ", ".join(paths()) in said
    assert f"engine native, path {served['native_path']}" in said


@pytest.mark.slow
def test_without_the_core_it_serves_on_onnx_runtime_and_says_so(bundle_path):
    with serving(bundle_path, "--device", "cpu", "--drain-s", 0, command=WITHOUT_THE_CORE) as http:
        served, reply = http.get("/model").json(), http.post("/score", json=REQUEST | {"top_k": 5}).json()
        assert (served["engine"], served["native_path"]) == ("onnxruntime", None)
        assert "cannot be loaded" in served["note"]
        [warning] = (line["message"] for line in log_lines(http) if line["level"] == "warning")
        assert "python -m coldrank.native.build" in warning
    assert reply["scores"] == pytest.approx(np.sort(scores(bundle_path))[:-6:-1], abs=1e-5)
    doctor = subprocess.run([*WITHOUT_THE_CORE, "doctor"], capture_output=True, text=True)
    assert (doctor.returncode, "FAULT: the native core cannot be loaded" in doctor.stdout) == (1, True)
