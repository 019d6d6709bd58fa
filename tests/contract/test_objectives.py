"""Several labels: every model and engine predicts each, and `rank_by` blends them."""

import numpy as np
import pytest
import torch

from coldrank import Ranker
from coldrank.errors import RequestError
from coldrank.spec import Spec, load_spec
from coldrank_export.checks import encoded
from coldrank_training.report.page import render
from coldrank_training.run import Run
from feed_support import ITEMS, LABELS, OBJECTIVES, objectives_model, served, with_outcomes, write_feed
from support import OTHER_MODELS, serving, train_quickly

USER, EVERY = {"user_id": 7}, list(range(ITEMS))


@pytest.fixture(scope="module")
def folder(built):
    return objectives_model(built)


@pytest.fixture(scope="module")
def ranker(folder):
    with Ranker(folder / "bundle") as ranker:
        yield ranker


def test_each_label_is_served_close_to_its_true_mean(folder):
    with serving(folder / "bundle") as client:
        replies, true = served(client)
        assert client.get("/model").json()["labels"] == LABELS
        bad = client.post("/score", json={"items": [1], "rank_by": {"sum": {"clik": 1}}})
        bodies = ('{"items": [1], "rank_by": {"sum": {"buy": %s}}}' % weight for weight in ("NaN", "1e999"))  # noqa: UP031
        assert [client.post("/score", content=body).json()["field"] for body in bodies] == ["rank_by.sum.buy"] * 2
    assert (bad.status_code, bad.json()["field"]) == (422, "rank_by.sum.clik")
    assert replies[0]["scores"] == replies[0]["objectives"]["click"]
    assert "rank_values" not in replies[0]
    for label in LABELS:
        predicted = np.array([reply["objectives"][label] for reply in replies])
        assert np.corrcoef(predicted.ravel(), true[label].ravel())[0, 1] > 0.85, label
        assert predicted.mean() == pytest.approx(true[label].mean(), rel=0.12), label


def test_a_label_is_never_likelier_than_the_one_it_follows(ranker):
    objectives = ranker.score(user=USER, items=EVERY).objectives
    assert (objectives["buy"] < objectives["click"]).all()


@pytest.mark.parametrize("engine", ["onnxruntime", "torch"])
def test_the_engines_agree(folder, ranker, engine):
    expected = ranker.score(user=USER, items=EVERY)
    with Ranker(folder / "bundle", engine=engine, device="cpu", sub_batch=64) as other:
        np.testing.assert_allclose(other.score(user=USER, items=EVERY).predictions, expected.predictions, rtol=0.02)
        best = other.score(user=USER, items=EVERY, top_k=5)
        longest = other.score(user=USER, items=EVERY, top_k=5, rank_by={"sum": {"watch": 1}})
    np.testing.assert_allclose(best.objectives["watch"], expected.objectives["watch"][best.items], rtol=0.02)
    np.testing.assert_allclose(longest.rank_values, np.sort(expected.objectives["watch"])[:-6:-1], rtol=0.02)
    assert ranker.engine.name == "native"


@pytest.mark.parametrize(
    ("rank_by", "formula"),
    [
        ({"sum": {"buy": 50, "watch": 0.1, "like": -30}}, lambda o: 50 * o["buy"] + 0.1 * o["watch"] - 30 * o["like"]),
        ({"product": {"click": -1, "buy": 0.5}}, lambda o: o["buy"] ** 0.5 / o["click"]),
    ],
    ids=["sum", "product"],
)
def test_rank_by_orders_by_the_blend(ranker, rank_by, formula):
    plain = ranker.score(user=USER, items=EVERY)
    values = formula({label: column.astype(np.float64) for label, column in plain.objectives.items()})
    np.testing.assert_allclose(ranker.score(user=USER, items=EVERY, rank_by=rank_by).rank_values, values)
    bids = np.random.default_rng(0).random(ITEMS)
    best = ranker.score(user=USER, items=EVERY, rank_by=rank_by, bids=bids, top_k=ITEMS)
    assert best.items == np.argsort(-values * bids).tolist()
    np.testing.assert_allclose(best.rank_values, (values * bids)[best.items])
    np.testing.assert_array_equal(best.scores, plain.scores[best.items])


def test_the_whole_catalog_is_ranked_by_the_blend_across_chunks(ranker, monkeypatch):
    monkeypatch.setattr("coldrank.all_items.CHUNK", 64)
    request = {"user": USER, "top_k": 20, "rank_by": {"sum": {"like": -1, "buy": 0.2}}}
    listed, whole = (ranker.score(items=items, **request) for items in (EVERY, "all"))
    assert list(whole.items) == listed.items
    np.testing.assert_allclose(whole.rank_values, listed.rank_values, atol=1e-6)
    np.testing.assert_allclose(whole.predictions, listed.predictions, rtol=1e-5)


def test_no_candidates_give_empty_lists(ranker):
    reply = ranker.score(items=[], rank_by={"sum": {"buy": 1}}).reply()
    assert [len(reply["rank_values"]), *map(len, reply["objectives"].values())] == [0] * 5


@pytest.mark.parametrize(
    ("rank_by", "field"),
    [
        ("buy", "rank_by"),
        ({"sum": {"buy": 1}, "product": {"buy": 1}}, "rank_by"),
        ({"sum": {}}, "rank_by.sum"),
        ({"product": {"bye": 1}}, "rank_by.product.bye"),
        ({"sum": {"buy": float("nan")}}, "rank_by.sum.buy"),
        ({"sum": {"buy": 10**400}}, "rank_by.sum.buy"),
        ({"sum": {"buy": "1"}}, "rank_by.sum.buy"),
        ({"product": {"buy": -5000}}, "rank_by"),
    ],
)
def test_a_bad_blend_is_named(ranker, rank_by, field):
    with pytest.raises(RequestError) as caught:
        ranker.score(user=USER, items=EVERY, rank_by=rank_by)
    assert caught.value.field == field


def test_the_report_and_the_card_cover_each_label(folder, ranker):
    run = Run.load(folder / "run")
    trained, exported = (each.quality["test"].objectives for each in (run.summary, ranker.bundle.card))
    assert list(trained) == LABELS[1:]
    assert [each.gauc for each in exported.values()] == pytest.approx([e.gauc for e in trained.values()], abs=2e-3)
    assert trained["watch"].rmse > 0
    assert trained["watch"].logloss is None
    page = render(run)
    assert all(f"cold: {label}" in page for label in LABELS[1:])


def test_sampled_negatives_leave_every_label_calibrated(tmp_path):
    log = with_outcomes(6000)
    kept = log["click"] | (np.random.default_rng(0).random(len(log["click"])) < 0.3)
    data = {"label": LABELS, "objectives": OBJECTIVES, "negative_rate": 0.3}
    run = train_quickly(write_feed(tmp_path, {name: column[kept] for name, column in log.items()}, data, {"epochs": 2}))
    columns = {name: log[name][:, None] for name in ("user_id", "item_id")}
    with torch.no_grad():
        means = run.model.probabilities(encoded(run.snapshot, columns, len(kept))).mean(dim=0)
    assert means.tolist() == pytest.approx([np.ma.filled(log[label], 0).mean() for label in LABELS], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("model", OTHER_MODELS)
def test_every_model_has_a_head_for_each_label(model, tmp_path):
    data = {"label": LABELS, "objectives": OBJECTIVES, "request_id": "page"}
    path = write_feed(tmp_path, with_outcomes(2000), data, {"epochs": 10, "l2": 2})
    spec = load_spec(path).model_dump()
    spec["features"]["user"]["clicked"] = {"history": "item_id", "length": 3}
    run = train_quickly(path, model, Spec.model_validate(spec))
    bundle = run.export(tmp_path / "bundle")  # which compares the engines with torch
    assert bundle.plan() or model in ("din", "sedeepfm")
    further = bundle.card.quality["test"].objectives
    assert list(further) == LABELS[1:]
    assert np.mean([each.request_auc for each in further.values()]) > 0.6


@pytest.mark.slow
def test_an_int8_export_keeps_each_label(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("coldrank_export.writer.INT8_GAUC_LOSS", 0.01)  # a rare label's GAUC is noisy on so few rows
    run = Run.load(folder / "run")
    exported = run.export(tmp_path / "bundle", "int8").card.quality["test"].objectives
    for label, each in run.summary.quality["test"].objectives.items():
        assert exported[label].auc == pytest.approx(each.auc, abs=0.005)
