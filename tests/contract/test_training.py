"""What training promises, on simulated logs."""

import duckdb
import numpy as np
import pytest
import torch

from coldrank import Ranker
from coldrank.features.values import take
from coldrank.spec import Spec, load_spec
from coldrank_export.checks import encoded
from coldrank_training.data.dataset import load_dataset
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.run import Run
from support import train_quickly


def changed(spec_path, **sections):
    document = load_spec(spec_path).model_dump()
    return Spec.model_validate(document | {name: document[name] | part for name, part in sections.items()})


def rewritten(spec_path, tmp_path, query):
    """A log made from the shared one, which `query` knows as `log`."""
    duckdb.sql(f"with log as (from '{spec_path.parent}/log-000.parquet') {query}").write_parquet(
        str(tmp_path / "l.parquet")
    )
    return str(tmp_path / "l.parquet")


def weights(run):
    return torch.cat([tensor.flatten() for tensor in run.model.state_dict().values()])


def test_a_seed_repeats_a_run(spec_path):
    first, again, other = (
        train_quickly(spec_path, spec=changed(spec_path, train={"epochs": 1, "seed": s})) for s in (0, 0, 1)
    )
    assert torch.equal(weights(first), weights(again))
    assert not torch.equal(weights(first), weights(other))


def test_held_out_rows_shape_no_vocabulary_and_test_rows_no_weight(spec_path, tmp_path):
    late = "row_number() over (order by time) > 18000"
    replaced = f"if({late}, 77, tab) as tab, if({late}, 1 - click, click) as click"
    log = rewritten(spec_path, tmp_path, f"select * replace ({replaced}) from log order by time")
    plain, altered = (
        train_quickly(spec_path, spec=changed(spec_path, data=data, train={"epochs": 1}))
        for data in ({}, {"train": log})
    )
    assert torch.equal(weights(plain), weights(altered))
    assert altered.summary.quality["test"].auc < 0.5 < plain.summary.quality["test"].auc


@pytest.mark.slow
def test_scores_stay_calibrated_when_negatives_were_sampled(spec_path, tmp_path):
    log = rewritten(spec_path, tmp_path, "from log where click = 1 or hash(time) % 4 = 0")
    run = train_quickly(spec_path, spec=changed(spec_path, data={"train": log, "negative_rate": 0.25}))
    run.export(tmp_path / "bundle")
    rows = duckdb.sql(
        f"select user_id, tab, item_id, true_score from '{spec_path.parent}/log-000.parquet' limit 600"
    ).fetchall()
    with Ranker(tmp_path / "bundle") as ranker:
        scores = [ranker.score(user={"user_id": u}, context={"tab": t}, items=[i]).scores[0] for u, t, i, _ in rows]
    assert np.mean(scores) == pytest.approx(np.mean([row[3] for row in rows]), rel=0.15)  # uncorrected, it is 1.8 times
    assert run.summary.quality["test"].calibration == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("side", ["user", "item"])
def test_a_stranger_gets_a_calibrated_score(run_path, side):
    run = Run.load(run_path)
    log = run.holdouts["test"]
    blank = run.snapshot.encoder.blank(len(log))
    columns = log.columns | {name: blank[name] for name in run.snapshot.spec.columns(side)}
    columns[f"{side}_id"] = np.full((len(log), 1), -5)
    with torch.no_grad():
        scores = run.model.probabilities(encoded(run.snapshot, columns, len(log)))
    assert float(scores.mean()) == pytest.approx(log.labels.mean(), rel=0.25)


@pytest.mark.parametrize(("model", "teacher"), [("cold", "ensemble"), ("two-tower", "din")])
@pytest.mark.slow
def test_the_default_recipe_distils(spec_path, model, teacher):
    summary = train_quickly(
        spec_path, model, changed(spec_path, train={"teacher": teacher, "epochs": 3}), quick=False
    ).summary
    searched = {trial.l2: trial.valid for trial in summary.trials if trial.name.startswith(f"{model}, L2")}
    assert len(searched) >= 3
    [student] = [trial for trial in summary.trials if "distilled" in trial.name]
    assert student.curve[-1].train_loss < student.curve[0].train_loss
    assert summary.recall > (0.9 if model == "cold" else 0.5)  # chance is 0.1
    assert summary.quality["valid"].gauc > summary.popularity["valid"].gauc + (0.03 if model == "cold" else 0.015)
    assert summary.quality["valid"].calibration == pytest.approx(1, abs=0.03)


def test_a_run_takes_no_fit_off_its_device(spec_path, monkeypatch):
    """A fit may be part of the teacher, which the recipe's next model reads on the GPU."""
    spec, fits, moved = changed(spec_path, train={"epochs": 1}), [], []
    run = (trainer := Trainer(quiet=True)).run
    monkeypatch.setattr(trainer, "run", lambda jobs: fits.extend(run(jobs)) or fits)
    monkeypatch.setattr(torch.nn.Module, "cpu", lambda model: moved.append(model) or model)
    Recipe(spec, load_dataset(spec, spec_path.parent), torch.device("cpu"), trainer).train("lr", quick=True)
    assert (len(moved), fits[0].model in moved) == (1, False)


def test_a_rankers_own_scores_teach(spec_path, run_path):
    spec = changed(spec_path, data={"ignore": ["play_time"]}, train={"teacher_column": "true_score"})
    assert (
        train_quickly(spec_path, spec=spec).summary.quality["test"].logloss
        < Run.load(run_path).summary.quality["test"].logloss
    )


@pytest.mark.slow
def test_a_log_alone_with_no_ids(tmp_path):
    """Also zip codes, hashed values, and crosses within one side."""
    random = np.random.default_rng(0)
    zips, x = random.choice(["02134", "10001", "94110"], 3000), random.normal(size=3000)
    clicks = random.random(3000) < np.where(zips == "02134", 0.8, 0.2)
    rows = (
        f"{z},{v:.3f},a|b,{'ac'[at % 2]},d{at % 500},{int(c)}"
        for at, (z, v, c) in enumerate(zip(zips, x, clicks, strict=True))
    )
    (tmp_path / "log.csv").write_text("\n".join(["zip,x,tags,tag,device,y", *rows]))
    context = {"zip": "category", "x": "number", "tags": "list", "tag": "category"}
    features = {
        "context": context | {"device": {"kind": "category", "hash_buckets": 16}},
        "cross": {"zip_x": {"combine": ["zip", "x"]}, "tagged": {"match": ["tags", "tag"]}},
    }
    document = {"data": {"train": "log.csv", "label": "y"}, "features": features, "model": {"hidden": [8]}}
    run = train_quickly(
        tmp_path / "spec.yaml", spec=Spec.model_validate(document | {"train": {"epochs": 3}}), quick=False
    )
    assert run.summary.quality["test"].gauc == run.summary.quality["test"].auc > 0.7
    assert len(run.snapshot.encoder.vocabularies.user) < 3 + 2 + 2 + 16 + 3 * 18
    assert take(run.holdouts["test"].columns, slice(1)).keys() == features["context"].keys()
    run.export(tmp_path / "bundle")
    with Ranker(tmp_path / "bundle") as ranker:
        text, number, other = (ranker.score(context={"zip": z}, items=[{}, {}]) for z in ("02134", 2134, 10001))
    assert (text.items, text.unknown_items) == ([0, 1], 0)
    assert text.scores[0] == number.scores[0] > 0.5 > other.scores[0]
