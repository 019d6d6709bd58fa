import json
import math
import signal
import subprocess

import numpy as np
import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score

from coldrank.bundle.card import Quality
from coldrank.spec import Spec, load_spec
from coldrank_training.auc import Auc
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.simulate import PLANTED_CROSSES, SPEC, Simulation
from coldrank_training.fitting.recipe import Recipe, Setting
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.metrics import Evaluator
from coldrank_training.run import Run
from coldrank_training.selection.bootstrap import interval, resampled
from coldrank_training.selection.cost_limit import CostLimit
from coldrank_training.selection.gates import SeBlock, gated, mean_gates
from coldrank_training.selection.permutation import permutation_importance
from coldrank_training.selection.record import Cost, Lead
from coldrank_training.selection.search import Search, crosses, everything, widths
from support import COLDRANK, coldrank, invoke

CPU = torch.device("cpu")


def test_the_gate_equals_one_worked_out_by_hand():
    block = SeBlock(count=2, size=2)
    with torch.no_grad():
        block.weight.copy_(torch.tensor([[4.0, 0, 0, 0], [2, 2, 0, 8]]))
        block.bias.copy_(torch.tensor([0.0, 1]))
    # At unit RMS the fields are (1, -1) and (0, -sqrt 2), and F D is 4.
    fields = torch.tensor([[[3.0, -3], [0, -0.5]]])
    expected = [1 / (1 + math.exp(-1)), 1 / (1 + math.exp(2 * math.sqrt(2) - 1))]
    assert block(fields)[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert block(fields * torch.tensor([[50.0], [0.1]]))[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_gate_mixes_a_field_with_another_rows_or_with_the_mean():
    fields, gates = torch.tensor([[[8.0]], [[0.0]]]), torch.tensor([[0.75], [0.0]])
    assert gated(fields, gates, noisy=True).flatten().tolist() == [6, 8]
    assert gated(fields, gates, noisy=False).flatten().tolist() == [7, 4]


@pytest.mark.slow
def test_gates_and_permutation_put_true_effects_above_noise(tmp_path):
    spec = load_spec(Simulation(rows=30_000, users=400, items=400).write(tmp_path))
    spec = spec.with_settings("model", embedding_size=8, hidden=(32,)).with_settings("train", batch_size=512)
    with Trainer(quiet=True) as trainer:
        recipe = Recipe(spec, load_dataset(spec, tmp_path), CPU, trainer)
        problem = recipe.encode("cold")
        gates = mean_gates(problem, 30, trainer.run)
        [plain] = recipe.run([recipe.job(problem, "cold", Setting(30))])
    rises = permutation_importance(plain.model, problem.valid, problem.evaluator)
    for importance in (gates, rises):
        assert set(importance) == set(spec.all_features())
        assert list(importance.values()) == sorted(importance.values(), reverse=True)
        noise = max(value for name, value in importance.items() if "noise" in name)
        assert min(importance[name] for name in (*PLANTED_CROSSES, "tab", "price")) > noise, importance


def test_a_weighted_auc_equals_scikit_learns():
    random = np.random.default_rng(0)
    labels, ranks, weights = random.integers(2, size=200), random.integers(9, size=200), random.integers(4, size=200)
    assert Auc(labels, ranks).overall(weights) == pytest.approx(roc_auc_score(labels, ranks, sample_weight=weights))


@pytest.mark.parametrize("metric", ["auc", "gauc", "logloss"])
def test_the_bootstrap_is_paired_and_resamples_users(metric):
    random = np.random.default_rng(0)
    scores, users = random.random(1200), np.repeat(np.arange(100), 12)
    labels = (random.random(1200) < scores).astype(np.float32)
    draws = resampled(Evaluator(labels, users), scores, metric)
    low, high = interval(draws)
    assert low < getattr(Evaluator(labels, users)(scores), metric) < high
    # Repeating each user's rows adds no evidence, though it would if rows were resampled.
    repeated = resampled(Evaluator(np.tile(labels, 3), np.tile(users, 3)), np.tile(scores, 3), metric)
    assert repeated == pytest.approx(draws)


@pytest.mark.parametrize("metric", ["request_auc", "recall_at_100", "ndcg_at_10", "auc"])
def test_the_bootstrap_covers_the_figures_within_requests(metric):
    random = np.random.default_rng(0)
    scores, requests = random.random(6000), np.repeat(np.arange(200), 30)
    labels = (random.random(6000) < scores**4).astype(np.float32)
    chances = 1.0 if metric == "request_auc" else np.where(scores > 0.5, 0.05, 0.5)
    evaluator = Evaluator(labels, requests, chances, requests)
    draws, figure = resampled(evaluator, scores, metric), getattr(evaluator(scores), metric)
    assert abs(draws.mean() - figure) < draws.std() / 4


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.001, 0.02, "COLD beats"), (-0.001, 0.02, "would do as well"), (-0.02, -0.001, "would do better")],
)
def test_a_two_tower_is_advised_unless_cold_is_ahead_beyond_noise(low, high, verdict):
    said = str(Lead(metric="request_auc", difference=(low + high) / 2, interval=(low, high)))
    assert verdict in said
    assert "request AUC" in said
    assert ("--model two-tower" in said) == (low < 0)


def test_only_a_cost_in_doubt_needs_a_load_test():
    limit = CostLimit()
    limit.note(1, fits=True)
    limit.note(4, fits=False)
    assert [limit.verdict(cost) for cost in (0.9, 2, 4.1, 5)] == [True, None, None, False]
    limit.note(0.8, fits=False)
    assert [limit.verdict(cost) for cost in (0.5, 0.9)] == [None, False]


def test_without_users_the_bootstrap_has_the_textbook_error():
    random = np.random.default_rng(0)
    evaluator, scores = Evaluator(random.integers(2, size=900).astype(np.float32), None), random.uniform(0.1, 0.9, 900)
    assert resampled(evaluator, scores, "logloss").std() == pytest.approx(evaluator.losses(scores).std() / 30, rel=0.1)


def test_widths_halve_down_to_a_narrow_layer():
    assert widths((128, 64, 8)) == [(128, 64, 8), (64, 32, 4), (32, 16, 4), (16, 8, 4)]
    assert widths((8, 2)) == [(8, 2)]


WORTH = {"region_x_brand": 0.05, "item_id": 0.04, "price": 0.03, "likes_genre": 0.02, "user_id": 1e-4, "age": 1e-4}


def search_within(limit_ms):
    """A world in which GAUC and cost are known sums."""
    spec = Spec.model_validate(SPEC)
    gates = {name: 0.9 if name in WORTH else 0.1 for name in [*WORTH, *spec.all_features()]}

    def cost(shape):
        ms = 1 + 2 * len(crosses(spec, shape.features)) + shape.hidden[0] / 32 + len(shape.features) / 1000
        return Cost(cpu_ms_per_request=ms, fits=ms <= limit_ms)

    def fit(shape):
        gauc = 0.6 + sum(WORTH.get(name, 1e-5) for name in shape.features) - 0.015 * (shape.hidden[0] < 32)
        return Quality(rows=1, auc=gauc, gauc=gauc, logloss=1, calibration=1)

    return Search(spec, gates, cost, fit)


@pytest.mark.parametrize(
    ("limit_ms", "kept_crosses", "hidden"),
    [
        (7.1, {"region_x_brand", "likes_genre"}, (64, 32)),  # crosses with closed gates go first
        (5.6, {"region_x_brand", "likes_genre"}, (16, 8)),  # width is worth less than a cross
        (4.1, {"region_x_brand"}, (32, 16)),  # the weaker cross goes
        (2.1, set(), (32, 16)),
    ],
)
def test_the_search_gives_up_only_what_the_budget_demands(limit_ms, kept_crosses, hidden):
    search = search_within(limit_ms)
    shape, every = search.choose(), set(search.spec.all_features())
    assert (set(shape.features), shape.hidden) == (every - set(crosses(search.spec, every)) | kept_crosses, hidden)
    assert all(each.fits or each.valid is None for each in list(search.tried.values())[1:])


def test_a_roomy_budget_keeps_everything_and_an_impossible_one_nothing():
    assert (search := search_within(100)).choose() == everything(search.spec)
    assert search_within(1).choose() is None


def test_the_gates_prune_where_the_number_of_features_decides():
    assert set(search_within(5.507).choose().features) == set(WORTH)


def test_a_choice_that_fails_under_load_gives_way_to_the_next():
    search = search_within(7.1)
    first = search.choose()
    search.note(first, Cost(cpu_ms_per_request=8, fits=False))
    assert search.choose() not in (first, None)


@pytest.fixture
def tiny_spec(tmp_path):
    path = Simulation(rows=6000, users=100, items=200).write(tmp_path / "data")
    spec = yaml.safe_load(path.read_text())
    spec["features"] = {
        "user": {"user_id": "category", "clicked": {"history": "item_id", "length": 4}, "noise_score": "number"},
        "item": {"item_id": "category", "price": "number", "noise_weight": "number"},
    }
    spec |= {"model": {"embedding_size": 4, "hidden": [16]}, "train": {"epochs": 2, "batch_size": 256, "l2": 10}}
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    return path


@pytest.mark.slow
def test_select_resumes_after_an_interruption_and_under_a_roomy_budget_gives_what_train_gives(tiny_spec, tmp_path):
    run = tmp_path / "run"
    arguments = ["select", tiny_spec, "--candidates", 20, "--p99-ms", 400, "--qps", 80, "--quick", "-o", run]
    with subprocess.Popen([*COLDRANK, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Mean gates") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 130
    assert "resume" in said
    assert "Traceback" not in said
    assert not run.exists()

    done = coldrank(*arguments)
    assert done.returncode == 0, done.stderr
    before, _, after = done.stderr.partition("Mean gates")
    assert "Resuming" in before
    assert "validation GAUC" not in before
    assert "validation GAUC" in after
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "run"]

    selection = json.loads((run / "selection.json").read_text())
    assert selection["timing"]["fits"]
    assert "two-tower" in done.stdout.partition("meets the budget")[2]
    assert {"Two-tower", "COLD as selected", "Teacher"} <= {row["name"] for row in selection["table"]}
    final = Run.load(run)
    invoke("train", tiny_spec, "-o", tmp_path / "trained")
    np.testing.assert_equal(final.model.arrays(), Run.load(tmp_path / "trained").model.arrays())
    assert final.summary.refit.rows == sum(map(len, final.holdouts.values()))
    assert "refitted on the" in (run / "report.html").read_text()
    assert (list(final.snapshot.encoder.features), list(final.snapshot.spec.model.hidden)) == (
        selection["selected"],
        selection["hidden"],
    )


@pytest.mark.slow
def test_an_impossible_budget_ends_with_the_nearest_miss_before_any_training(tiny_spec, tmp_path):
    done = coldrank("select", tiny_spec, "--p99-ms", 0.001, "--quick", "-o", tmp_path / "run")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: no model meets p99 0.001 ms")
    assert "nearest miss has 2 features, layers 16, and measured p99" in done.stderr
    assert "GAUC" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize(("option", "value"), [("p99-ms", "nan"), ("qps", "0"), ("candidates", "-1")])
def test_a_senseless_budget_is_named(option, value, spec_path, tmp_path):
    done = coldrank("select", spec_path, f"--{option}={value}", "-o", tmp_path / "run")
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: {option.replace('-', '_')}: ")
