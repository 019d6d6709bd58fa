"""`--engine torch` against ONNX Runtime. All but capture and replay runs on a CPU; with a GPU, those run too."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch.utils._python_dispatch import TorchDispatchMode

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.engines.base import EngineOptions
from coldrank.engines.torch.batcher import Batcher
from coldrank.engines.torch.engine import TorchEngine
from coldrank.engines.torch.graph import Graph
from coldrank.engines.torch.network import Network
from coldrank.engines.torch.runner import Runner
from coldrank.errors import DeviceError
from coldrank.features.table import Table
from support import OTHER_MODELS, serving

GPU = torch.cuda.is_available()
DEVICE, CPU = "cuda" if GPU else "cpu", torch.device("cpu")
TOLERANCE = {False: 1e-3, True: 5e-3}  # by `half`; ONNX Runtime itself rounds to fp16 between stages
WIDTH = 16
EVERY_MODEL = ["cold", "two-tower", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_MODELS[1:])]


def torch_ranker(bundle, half=False):
    ranker = Ranker(bundle, device="cpu")
    ranker.engine = TorchEngine(ranker.bundle, EngineOptions(device=DEVICE, sub_batch=WIDTH), half=half)
    return ranker


def requests(bundle):
    """From the catalog, inline and mixed; in one tile, in padded batches, and in more tiles than a batch holds."""
    sample = bundle.sample()
    ids, rows = sample.item_ids, sample.items
    mixed = [*rows[:20], {"item_id": "new"}, *({"item_id": each} for each in ids[50:90])]
    shapes = [ids[:1], ids[:WIDTH], ids[: 33 * WIDTH + 5], ids[100:140], rows[:3], rows[:70], mixed, ["new", ids[0]]]
    found = [{"user": sample.users[at], "context": sample.contexts[at], "items": x} for at, x in enumerate(shapes)]
    return [*found, {"items": ids[:40]}]


def assert_same_scores(ours, theirs, asked, tolerance):
    for request in asked:
        np.testing.assert_allclose(ours.score(**request).scores, theirs.score(**request).scores, rtol=0, atol=tolerance)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("model", EVERY_MODEL)
def test_every_model_scores_as_in_onnx_runtime(bundle_of, model, half):
    bundle = Bundle(bundle_of(model))
    assert_same_scores(torch_ranker(bundle, half), Ranker(bundle, device="cpu"), requests(bundle), TOLERANCE[half])


def test_an_fp32_bundle_stays_in_fp32(bundle_of):
    bundle = Bundle(bundle_of("cold", "fp32"))
    assert_same_scores(torch_ranker(bundle, half=True), Ranker(bundle, device="cpu"), requests(bundle), 1e-5)


def test_an_empty_catalog(bundle_path):
    bundle = Bundle(bundle_path)
    bundle.snapshot = replace(bundle.snapshot, items=Table.empty())
    ours = torch_ranker(bundle)
    assert ours.score(items=[1, 2]).unknown_items == 2
    assert_same_scores(ours, Ranker(bundle, device="cpu"), requests(bundle), TOLERANCE[False])


@pytest.mark.parametrize("top_k", [1, 5, WIDTH, 200])
@pytest.mark.parametrize("bid_on", ["nothing", "some", "none"])
def test_top_k_is_a_stable_sort_by_score_times_bid(bundle_path, top_k, bid_on):
    ranker, random = torch_ranker(bundle_path), np.random.default_rng(0)
    sample = ranker.bundle.sample()
    # An id as a number and as text scores the same and is echoed as sent, which shows the order of ties.
    items = [spell(each) for each in random.choice([*sample.item_ids[:5], -1], 90).tolist() for spell in (int, str)]
    bids = {"nothing": None, "some": random.choice([0, 1, 3.5], 180).tolist(), "none": [0.0] * 180}[bid_on]
    scores = ranker.score(user=sample.users[0], items=items).scores.tolist()
    expected = sorted(range(180), key=lambda at: -scores[at] * (bids[at] if bids else 1))[:top_k]
    ranking = ranker.score(user=sample.users[0], items=items, top_k=top_k, bids=bids)
    assert ranking.items == [items[at] for at in expected]
    assert ranking.scores.tolist() == [scores[at] for at in expected]


def test_requests_that_share_batches_keep_their_own_scores(bundle_path):
    ours, theirs = torch_ranker(bundle_path), Ranker(bundle_path, device="cpu")
    asked = requests(ours.bundle) * 6
    with ThreadPoolExecutor(8) as threads:
        for request, ranking in zip(asked, threads.map(lambda each: ours.score(**each), asked), strict=True):
            np.testing.assert_allclose(ranking.scores, theirs.score(**request).scores, rtol=0, atol=TOLERANCE[False])


def test_a_lone_job_runs_at_once_and_those_that_wait_run_together():
    batches, started, release = [], threading.Event(), threading.Event()

    def work(jobs):
        batches.append(jobs)
        started.set()
        release.wait(60)
        return [12 // job for job in jobs]

    batcher, calls = Batcher(work, most=3), []
    with ThreadPoolExecutor(6) as threads:
        calls.append(threads.submit(batcher.run, [1]))
        assert started.wait(60)
        for jobs, waiting in [([2, 3], 2), ([4], 3), ([0], 4), ([6, 6], 6), ([12], 7)]:
            calls.append(threads.submit(batcher.run, jobs))
            deadline = time.monotonic() + 60
            while len(batcher) < waiting and time.monotonic() < deadline:
                time.sleep(0.001)
        release.set()
    assert batches == [[1], [2, 3, 4], [0, 6, 6], [12]]
    assert [type(call.exception()) for call in calls[3:5]] == [ZeroDivisionError] * 2
    assert [calls[at].result() for at in (0, 1, 2, 5)] == [[12], [6, 4], [3], [1]]


class Calls(TorchDispatchMode):
    """The operators that torch runs, below vmap."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.operators.add(operator)
        return operator(*arguments, **(options or {}))


@pytest.mark.filterwarnings("error:There is a performance drop")  # vmap's warning that it loops over the tiles
@pytest.mark.parametrize("model", EVERY_MODEL)
def test_what_is_captured_never_touches_the_host(bundle_of, model):
    """A capture fails on reading a value, on a shape that depends on values, and on a tensor made from host data."""
    network = Network(Bundle(bundle_of(model)), CPU, half=True)
    runners = [Runner(network, WIDTH, inline, graphs=False) for inline in (False, True)]
    with Calls() as calls:
        for runner in runners:
            runner.compute(1)
            runner.compute(4)
    banned = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert torch.ops.aten.sort.stable in calls.operators
    assert [each for each in calls.operators if banned & set(each.tags) or "lift_fresh" in str(each)] == []


def one_node(operator, x, *constants, **attributes):
    """A graph of one operator on the input `x`."""
    arrays = [np.asarray(each) for each in constants]
    weights = [numpy_helper.from_array(array, f"c{at}") for at, array in enumerate(arrays)]
    node = helper.make_node(operator, ["x", *(each.name for each in weights)], ["y"], **attributes)
    source = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph([node], "one", [source], [helper.make_empty_tensor_value_info("y")], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


WHOLE = np.arange(-12, 12, dtype=np.int32).reshape(2, 3, 4)
REAL = WHOLE.astype(np.float32)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Div", [WHOLE, np.int32(5)], {}),
        ("Gather", [REAL, -1], {"axis": 2}),
        ("Gather", [REAL, [[2, 0], [1, 1]]], {"axis": -2}),
        ("Gather", [REAL.ravel(), [[2, 0], [1, 1]]], {}),
        ("GatherElements", [REAL[0], np.int32([[3, 0], [1, 1], [2, 0]])], {"axis": 1}),
        ("Gemm", [REAL[0], REAL[1]], {"transA": 1, "alpha": 0.5}),
        ("Gemm", [REAL[0], REAL[1], REAL[0, :, 0]], {"transB": 1, "beta": 2.0}),
        ("Greater", [WHOLE, np.int32(5)], {}),
        ("Identity", [REAL], {}),
        ("Less", [WHOLE, np.int32(5)], {}),
        ("Mod", [WHOLE, np.int32(5)], {}),
        ("Mod", [WHOLE, np.int32(5)], {"fmod": 1}),
        ("Neg", [REAL], {}),
        ("Pad", [REAL, [0, 1, 2, 3, 0, 1], np.float32(7)], {}),
        ("ReduceSum", [WHOLE], {}),
        ("ReduceSum", [REAL], {"noop_with_empty_axes": 1}),
        ("Reshape", [REAL, [0, -1]], {}),
        ("Slice", [REAL, [1, -3], [2**63 - 1, -1]], {}),
        ("Squeeze", [REAL[:1, :, :1], [-1]], {}),
        ("Unsqueeze", [REAL, [-1, 0]], {}),
        ("Where", [WHOLE > 0, REAL, np.float32(7)], {}),
    ],
)
def test_operators_beyond_the_models_cases(operator, inputs, attributes):
    model = one_node(operator, *inputs, **attributes)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    found = Graph(model, Path(), CPU, half=False)({"x": torch.tensor(inputs[0])})["y"]
    np.testing.assert_array_equal(found.numpy(), session.run(None, {"x": inputs[0]})[0], strict=True)


def test_what_it_cannot_run_is_refused_by_name(bundle_path):
    with pytest.raises(DeviceError, match="no operator Erf"):
        Graph(one_node("Erf", REAL), Path(), CPU, half=False)
    reshape = one_node("Reshape", REAL, [-1])
    reshape.graph.ClearField("initializer")
    with pytest.raises(DeviceError, match="constant arguments for Reshape"):
        Graph(reshape, Path(), CPU, half=False)
    bundle = Bundle(bundle_path)
    bundle.card = bundle.card.model_copy(update={"precision": "int8"})
    with pytest.raises(DeviceError, match="int8"):
        Ranker(bundle, engine="torch")


@pytest.mark.skipif(GPU, reason="this machine has a GPU")
def test_cuda_is_refused_without_a_gpu_and_auto_says_why(bundle_path):
    with pytest.raises(DeviceError, match=r"CUDA is not in use: .*torch"):
        Ranker(bundle_path, engine="torch", device="cuda")
    engine = Ranker(bundle_path, engine="torch").engine
    assert (engine.device, "torch" in engine.note) == ("cpu", True)


@pytest.mark.slow
def test_it_serves(bundle_path):
    theirs = Ranker(bundle_path, device="cpu")
    sample = theirs.bundle.sample()
    request = {"user": sample.users[0], "items": sample.item_ids, "top_k": 10}
    with serving(bundle_path, "--engine", "torch", "--threads", 1) as http:
        assert http.get("/model").json()["engine"] == "torch"
        scores = http.post("/score", json=request).json()["scores"]
    assert scores == pytest.approx(theirs.score(**request).scores, abs=TOLERANCE[GPU])
