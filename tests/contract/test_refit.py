"""The refit on held-out rows, on a simulated log in which some items appear late."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.events.batch import Events
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import StoredLog
from coldrank_training.data.timeline import Timeline
from coldrank_training.fitting import optimizer
from coldrank_training.fitting.loop import TrainingLoop
from coldrank_training.fitting.progress import Progress, fingerprint
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.refit import refit
from coldrank_training.run import Run
from support import invoke, serving

ROWS, START, HIT, FLOP = 10_000, 1_700_000_000, 100, 101
FEATURES = {
    "user": {"user_id": "category", "clicked": {"history": "item_id", "length": 4}},
    "item": {"item_id": "category", "colour": "category"},
    "cross": {"seen": {"counter": ["user_id", "item_id"]}, "taste": {"combine": ["user_id", "colour"]}},
}


def simulated(count=ROWS):
    """From row 9,100 on, a fifth of the views go to an item that most people click, or to one that few do."""
    random, at = np.random.default_rng(0), np.arange(count)
    items = np.where((at >= 9100) & (at % 5 == 0), HIT + at % 2, random.integers(40, size=count))
    chance = np.select([items == HIT, items == FLOP], [0.9, 0.03], 0.1 + items / 100)
    columns = {"user_id": random.integers(60, size=count), "item_id": items, "colour": items % 4, "time": START + at}
    return pa.table(columns | {"chance": chance, "click": random.random(count) < chance})


def written(folder, logs, features=FEATURES, data=None, **train):
    for name, log in logs.items():
        pq.write_table(log, folder / f"{name}.parquet")
    roles = {"label": "click", "user_id": "user_id", "item_id": "item_id", "time": "time", "ignore": ["chance"]}
    document = {
        "data": {name: f"{name}.parquet" for name in logs} | roles | (data or {}),
        "features": features,
        "model": {"embedding_size": 8, "hidden": [16]},
        "train": {"epochs": 2} | train,
    }
    (folder / "spec.yaml").write_text(yaml.safe_dump(document))
    return folder / "spec.yaml"


def trained(spec_path, model="cold", progress=None, quick=True):
    """The run before the refit, and after it."""
    spec = load_spec(spec_path)
    with Trainer(progress, quiet=True) as trainer:
        recipe = Recipe(spec, load_dataset(spec, spec_path.parent), torch.device("cpu"), trainer)
        measured = recipe.train(model, quick=quick)
        return measured, refit(recipe, measured)


def scores(run, log):
    return OnlineModel.of(run, 1).score(log.with_columns(run.snapshot.completed(log.columns)))


@pytest.mark.slow
def test_the_exported_model_knows_the_newest_rows_and_reports_figures_from_before_them(tmp_path):
    spec = written(tmp_path, {"train": simulated()})
    said = invoke("train", spec, "--quick", "-o", tmp_path / "run").stdout
    exported = invoke("export", tmp_path / "run", "-o", tmp_path / "bundle").stdout
    with Ranker(tmp_path / "bundle") as ranker:
        hit, flop = ranker.score(user={"user_id": 1}, items=[HIT, FLOP]).scores
    assert hit > flop + 0.2
    assert Bundle(tmp_path / "bundle").snapshot.origin.last_time == (START + ROWS - 1) * 10**6

    for text in (said, (tmp_path / "run" / "report.html").read_text()):
        assert "refitted on the 2,000 rows that had been held out" in text
    for text in (exported, invoke("evaluate", tmp_path / "bundle").stdout):
        assert "before the refit" in text
    reported = json.loads(invoke("evaluate", tmp_path / "bundle", "--json").stdout)
    expected = trained(spec)[0].summary.quality["test"]
    assert (reported["auc"], reported["gauc"]) == pytest.approx((expected.auc, expected.gauc), abs=1e-3)
    with serving(tmp_path / "bundle") as client:
        assert reported["before_refit"] is client.get("/model").json()["quality"]["test"]["before_refit"] is True


@pytest.mark.slow
def test_a_given_test_file_is_measured_on_the_final_model_and_never_learned(tmp_path):
    log = simulated(12_000)
    measured, run = trained(written(tmp_path, {"train": log[:ROWS], "test": log[ROWS:]}))
    final = run.summary.refit.quality["test"]
    assert final.logloss < measured.summary.quality["test"].logloss - 0.01
    assert final.calibration == pytest.approx(1, abs=0.1)
    card = run.export(tmp_path / "bundle", "fp32").card
    assert card.quality["test"].logloss == pytest.approx(final.logloss, abs=1e-4)
    assert (card.quality["valid"].before_refit, card.quality["test"].before_refit) == (True, False)
    assert card.quality["valid"].logloss == measured.summary.quality["valid"].logloss

    flipped = log[ROWS:].drop_columns("click").append_column("click", pa.array(~log[ROWS:]["click"].to_numpy()))
    _, other = trained(written(tmp_path, {"train": log[:ROWS], "test": flipped}))
    np.testing.assert_equal(other.model.arrays(), run.model.arrays())
    assert other.snapshot.origin.last_time == (START + ROWS - 1) * 10**6
    assert other.snapshot.counts["seen"].totals.sum(axis=0)[1] == ROWS


@pytest.mark.parametrize("valid", ["split off", "later", "interleaved"])
def test_counters_and_histories_are_those_of_the_whole_log(tmp_path, monkeypatch, valid):
    monkeypatch.setattr(StoredLog, "part_rows", 700)
    log, at = simulated(4000), np.arange(4000)
    held = {"later": at >= 3000, "interleaved": at % 4 == 1}.get(valid)
    logs = {"train": log} if held is None else {"train": log.filter(~held), "valid": log.filter(held)}
    _, run = trained(path := written(tmp_path, logs, epochs=1), "lr")
    assert run.summary.train_rows + run.summary.refit.rows == 4000

    views = Counter(zip(log["user_id"].to_pylist(), log["item_id"].to_pylist(), strict=True))
    assert sorted(run.snapshot.counts["seen"].totals[:-1, 1]) == sorted(views.values())
    dataset = load_dataset(load_spec(path), tmp_path)
    whole = Timeline.of(load_spec(path), dataset.every_row, dataset.users).users
    found = run.snapshot.stored("user", whole.index.keys)["clicked"]
    np.testing.assert_array_equal(found, whole.columns["clicked"])


def test_a_log_without_times_is_refitted_on_its_random_split(tmp_path):
    features = {"user": {"user_id": "category"}, "item": {"item_id": "category", "colour": "category"}}
    log = simulated(3000).drop_columns("time")
    measured, run = trained(written(tmp_path, {"train": log}, features, {"time": None}))
    assert run.summary.train_rows + run.summary.refit.rows == 3000
    held = Events.stack(list(run.holdouts.values()))
    assert scores(run, held).mean() == pytest.approx(held.labels.mean(), abs=1e-4)
    assert np.abs(scores(run, held) - scores(measured, held)).max() > 0.005


def test_the_refit_stays_calibrated_when_negatives_were_sampled(tmp_path):
    log = simulated(16_000)
    kept = log[:13_000].filter(log["click"].to_numpy()[:13_000] | (np.random.default_rng(1).random(13_000) < 0.25))
    features = {"user": {"user_id": "category"}, "item": {"item_id": "category", "colour": "category"}}
    _, run = trained(written(tmp_path, {"train": kept, "test": log[13_000:]}, features, {"negative_rate": 0.25}))
    truth = log[13_000:]["chance"].to_numpy().mean()
    assert scores(run, run.holdouts["test"]).mean() == pytest.approx(truth, rel=0.1)  # uncorrected, it is 1.8 times


@pytest.mark.parametrize(("model", "sparse_from"), [("din", 10**6), ("deepfm", 1), ("two-tower", 50)])
def test_the_learner_goes_on_from_the_refit(tmp_path, monkeypatch, model, sparse_from):
    """At 50 rows, the item table is dense while it is measured, and sparse once it has grown."""
    monkeypatch.setattr(optimizer, "SPARSE_FROM", sparse_from)
    measured, run = trained(written(tmp_path, {"train": simulated()}, epochs=1), model)
    assert (measured.snapshot.encoder.bags["item"].rows, run.snapshot.encoder.bags["item"].rows) == (48, 50)
    run.save(tmp_path / "run")
    run = Run.load(tmp_path / "run")
    learner, log = OnlineModel.of(run, 0.001), run.holdouts["test"]
    examples = log.with_columns(run.snapshot.completed(log.columns))
    before = learner.score(examples)
    learner.learn(examples, seed=0)
    assert 0 < np.abs(learner.score(examples) - before).mean() < 0.05


def test_a_finished_refit_is_not_done_again_and_any_of_its_rows_changes_the_fingerprint(tmp_path, monkeypatch):
    path = written(tmp_path, {"train": (log := simulated(3000))})
    _, first = trained(path, progress=Progress(tmp_path / "run", "key"))
    assert len(list((tmp_path / "run.progress" / "fits").iterdir())) == 2
    monkeypatch.delattr(TrainingLoop, "step")
    _, again = trained(path, progress=Progress(tmp_path / "run", "key"))
    np.testing.assert_equal((again.model.arrays(), again.optimizer), (first.model.arrays(), first.optimizer))

    spec, clicks = load_spec(path), log["click"].to_numpy().copy()
    key = fingerprint(spec, load_dataset(spec, tmp_path), "cpu")
    clicks[-1] = ~clicks[-1]
    written(tmp_path, {"train": log.drop_columns("click").append_column("click", pa.array(clicks))})
    assert fingerprint(spec, load_dataset(spec, tmp_path), "cpu") != key


@pytest.mark.slow
def test_the_items_of_test_rows_and_their_values_do_not_reach_distillation(tmp_path):
    log, students = simulated(4000), []
    items, colours = (log[name].to_numpy()[3000:] for name in ("item_id", "colour"))
    others = {"item_id": np.where(items < 10, items + 500, items), "colour": 3 - colours}
    for test in (log[3000:], pa.table(log[3000:].to_pydict() | others)):
        measured, _ = trained(
            written(tmp_path, {"train": log[:3000], "test": test}, l2=20, teacher="din", epochs=1), quick=False
        )
        students.append(measured.summary.trials[-1])
    assert students[0].name == "cold, distilled"
    assert students[0] == students[1]
