"""Values that a request sends for each candidate: in the spec, in training, on each engine, and online."""

import numpy as np
import orjson
import pytest
import torch
from scipy.stats import rankdata

from candidate_support import SPEC, START, candidate_model, impressions, requests_of, write_log
from coldrank import Ranker
from coldrank.bench.requests import draw_requests
from coldrank.bundle.bundle import Bundle
from coldrank.errors import RequestError
from coldrank.features import candidates
from coldrank.features.encoder import Encoder
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.values import to_column
from coldrank.live.bodies import read_events
from coldrank.request import Reader, ScoreRequest
from coldrank.spec import Spec, load_spec
from coldrank_export.checks import encoded
from coldrank_export.writer import write_bundle
from coldrank_training.data.dataset import load_dataset
from coldrank_training.examples.examples import Examples
from coldrank_training.fitting.candidate_dropout import CandidateDropout
from coldrank_training.fitting.encoded import EncodedDataset, features_for
from coldrank_training.models import MODELS
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.run import Run
from coldrank_training.selection.search import Search
from live_support import Live

slow = pytest.mark.slow
ASK = {"user": {"user_id": 3}, "context": {"tab": 1}}
OWN = ("recall_score", "source", "reasons")


@pytest.fixture(scope="module")
def folder(built):
    return candidate_model(built)


@pytest.fixture(scope="module")
def ranker(folder):
    with Ranker(folder / "bundle", device="cpu") as ranker:
        yield ranker


def sent(ranker, request):
    """As the server reads it."""
    return ranker.rank(ScoreRequest.parse(orjson.dumps(request)))


def spec_with(label="click", **features):
    sections = {name: own | features.get(name, {}) for name, own in SPEC["features"].items()}
    return Spec.model_validate({"data": SPEC["data"] | {"label": label}, "features": sections})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": None}, r"candidate\.recall_score: needs data\.label"),
        ({"candidate": {"x": "time"}}, "is a time, and a candidate's value is a number, a category or a list"),
        ({"candidate": {"x": {"kind": "category", "hash_buckets": 9}}}, "hash_buckets does not apply"),
        ({"candidate": {"x": {"counter": ["source"]}}}, r"belongs under features\.cross"),
        ({"item": {"x": {"combine": ["brand", "source"]}}}, r"belongs under features\.cross"),
        ({"cross": {"x": {"match": ["clicked", "reasons"]}}}, "which a match cannot read"),
        ({"cross": {"x": {"related": "source"}}}, "no category of the item"),
        ({"user": {"x": {"history": "source"}}}, "no category or list of the item"),
    ],
)
def test_the_spec_refuses_what_cannot_read_them(changes, message):
    with pytest.raises(ValueError, match=message):
        spec_with(**changes)


def test_a_two_tower_reads_none_and_the_search_can_drop_them_all():
    spec = spec_with()
    cached = {"user_id", "clicked", "tab", "item_id", "brand"}
    assert set(features_for("two-tower", spec)) == cached
    search = Search(spec, dict.fromkeys(spec.all_features(), 1.0), cost=None, fit=None)
    assert list(search._feature_sets())[-1] == cached


@pytest.mark.parametrize("has_core", [True, False])
def test_a_number_is_its_rank_its_tail_and_whether_it_is_there(has_core, monkeypatch):
    if not has_core:
        monkeypatch.setattr(candidates, "core", None)
    statistics = Statistics(
        features=("recall_score",), widths={"recall_score": 1}, edges={"recall_score": (0, 1, 2, 10)}, prior=0.5
    )
    numbers = np.array([[-np.inf], [0.5], [1], [1.5], [4], [1e300], [np.nan]])
    values = Encoder(spec_with(), statistics, Vocabularies()).crosses.values({"recall_score": numbers})
    expected = [[-1.5, -2, 1], [-1, -1, 1], [-0.5, 0, 1], [0, 0, 1], [0.75, 0.5, 1], [1.5, 2, 1], [0, 0, 0]]
    assert values["pair_values"].tolist() == expected


def test_a_marker_of_no_value_is_missing_in_text_as_in_python():
    spec = Spec.model_validate(SPEC | {"data": SPEC["data"] | {"csv": {"missing": ["-1", "none"]}}})
    items = {"item_id": [1, 2, 3], "recall_score": [-1, 0.5, None], "source": ["ann", "none", -1]}
    for form in (items, ScoreRequest.parse(orjson.dumps({"items": items})).items):
        given = Reader(spec, OWN, {}).items(form)
        assert np.isnan(given.candidate["recall_score"][:, 0]).tolist() == [True, False, True]
        assert (given.candidate["source"][:, 0] == -(2**63)).tolist() == [False, True, True]
        assert given.columns == {}


@slow
@pytest.mark.parametrize("engine", ["native", "onnxruntime", "torch"])
def test_each_engine_scores_as_the_trained_model_does(folder, engine):
    run, log = Run.load(folder / "run"), impressions(150, seed=1)
    items = {name: list(log[name]) if name == "reasons" else log[name].tolist() for name in ("item_id", *OWN)}
    items["item_id"][5], items["source"][7], items["source"][8], items["recall_score"][9] = "new", None, "odd", None
    rows = items | {"user_id": [3] * 1500, "tab": [1] * 1500}
    columns = {name: to_column(values, run.snapshot.spec.columns()[name]) for name, values in rows.items()}
    with torch.no_grad():
        expected = run.model.probabilities(encoded(run.snapshot, columns, 1500)).numpy()
    with Ranker(folder / "bundle", device="cpu", engine=engine, threads=2, sub_batch=200) as ranker:
        assert sent(ranker, ASK | {"items": items}).scores == pytest.approx(expected, abs=4e-3)


@slow
def test_every_form_of_items_scores_alike_and_the_item_stage_never_runs(ranker, monkeypatch):
    columns = {"item_id": [4, 9, 4], "recall_score": [0.3, None, 2.5], "source": ["fresh", "friends", None]}
    objects = [{name: each[at] for name, each in columns.items() if each[at] is not None} for at in range(3)]
    arrays = columns | {"item_id": np.array([4, 9, 4]), "recall_score": np.array([0.3, np.nan, 2.5])}
    monkeypatch.delattr(ranker.engine, "prepare_items")
    scores = sent(ranker, ASK | {"items": columns}).scores.tolist()
    assert scores[2] > 3 * scores[0]
    for items in (columns, objects, arrays):
        assert ranker.score(items=items, **ASK).scores.tolist() == scores
    best = sent(ranker, ASK | {"items": columns, "top_k": 1, "exclude": [9]})
    assert (list(best.items), best.scores.tolist()) == ([4], [scores[2]])


@slow
def test_a_value_that_is_left_out_is_missing_and_the_model_still_ranks(ranker):
    ids = list(range(300))
    alone = ranker.score(items=ids, **ASK).scores
    assert (sent(ranker, ASK | {"items": {"item_id": ids, "source": [None] * 300}}).scores == alone).all()
    assert ranker.score(items="all", top_k=300, **ASK).scores.tolist() == sorted(alone.tolist(), reverse=True)
    log = impressions(200, seed=1)
    blind = np.concatenate([sent(ranker, each).scores for each in requests_of(log, ())])
    assert blind.mean() == pytest.approx(log["chance"].mean(), rel=0.15)
    assert np.corrcoef(rankdata(blind), rankdata(log["blind_chance"]))[0, 1] > 0.7


@slow
@pytest.mark.parametrize(
    ("request_", "field", "message"),
    [
        ({"items": {"item_id": [1, 2], "source": ["a"]}}, "items.source", "has 1 values for 2 items"),
        ({"items": {"recall_score": [1, 2, 3], "item_id": [1, 2]}}, "items.recall_score", "has 3 values for 2 items"),
        ({"items": {"item_id": [1], "recall_score": 0.5}}, "items.recall_score", "expected a list"),
        ({"items": {"item_id": [1, 2], "recall_score": [1, "high"]}}, "items.recall_score[1]", "expected a number"),
        ({"items": {"item_id": [1, 2], "source": ["a", ["b"]]}}, "items.source[1]", "expected text"),
        ({"items": {"item_id": [1, None], "source": ["a", "b"]}}, "items.item_id[1]", "an id is required"),
        ({"items": {"item_id": [1], "sorce": ["a"]}}, "items.sorce", "did you mean 'source'"),
        ({"items": [{"item_id": 1, "recall_score": {}}]}, "items[0].recall_score", "expected a number"),
        ({"items": [1], "context": {"source": "a"}}, "context.source", "sent under 'items' with each request"),
    ],
)
def test_a_wrong_column_is_named(ranker, request_, field, message):
    with pytest.raises(RequestError, match=message) as caught:
        sent(ranker, request_)
    assert caught.value.field == field


@slow
def test_an_explanation_shows_them(ranker):
    items = {"item_id": [4, 9], "recall_score": [0.3, None], "source": ["friends", "unheard of"]}
    first, second = sent(ranker, ASK | {"items": items, "explain": True}).explanation["items"]
    assert (first["values"]["recall_score"], first["values"]["source"]) == (0.3, "friends")
    assert (second["values"]["recall_score"], second["values"]["source"]) == (None, "unheard of")
    assert ("source" in first["unseen"], "source" in second["unseen"]) == (False, True)


@slow
def test_drawn_requests_carry_them_and_the_item_table_does_not(ranker):
    assert not ranker.bundle.snapshot.items.columns.keys() & set(OWN)
    for form in ("ids", "columns", "rows"):
        request = ScoreRequest.parse(draw_requests(ranker.bundle, 50, 1, form=form)[0])
        values = ranker.inputs(request)["item"]
        assert min(len(np.unique(values[name])) for name in OWN) >= 3


@slow
@pytest.mark.parametrize("model", ["deepfm", "din"])
def test_other_models_read_them_and_export(folder, model, tmp_path):
    run = Run.load(folder / "run")
    torch.manual_seed(0)
    network = MODELS[model](run.snapshot.encoder).requires_grad_(False)
    for pooled in network.pooled():
        pooled.table[:-1].normal_(0, 0.3)
    bundle = write_bundle(tmp_path / "bundle", model, network, run.snapshot, run.sample, {})  # it checks parity
    with Ranker(bundle, device="cpu") as ranker:
        items = {"item_id": [4] * 3, "recall_score": [0.3, 2, 0.3], "source": ["fresh", "fresh", "friends"]}
        assert len(set(ranker.score(items=items, **ASK).scores.tolist())) == 3


def test_a_dropped_value_looks_to_every_feature_as_one_that_a_request_left_out(tmp_path):
    fading = {"by_source": {"counter": ["source"], "half_lives": ["1h"]}}
    spec = load_spec(write_log(tmp_path, pages=60, cross=fading))
    examples = Examples.of(spec, load_dataset(spec, tmp_path))
    data = EncodedDataset.of(spec, examples, list(spec.all_features()), torch.device("cpu"))
    rows = examples.dataset.train.read().columns
    whole = encoded(data.snapshot, rows, count := len(rows["tab"]))
    x = {name: tensor.clone() for name, tensor in whole.items()}
    CandidateDropout(data.encoder, torch.device("cpu"))(x, torch.Generator().manual_seed(0))

    def same_rows(other):
        return torch.stack([torch.isclose(x[name].double(), other[name].double()).all(dim=1) for name in x]).all(dim=0)

    lacking = [
        same_rows(encoded(data.snapshot, {name: c for name, c in rows.items() if name not in lost}, count))
        for lost in ([name for at, name in enumerate(OWN) if choice >> at & 1] for choice in range(8))
    ]
    assert torch.stack(lacking).any(dim=0).all()
    assert 0.03 < lacking[-1].float().mean() < 0.1
    assert lacking[0].float().mean() >= 0.9


@slow
def test_feedback_brings_them_to_the_counters_and_the_learner(folder, tmp_path):
    live, random = Live(folder / "bundle", tmp_path / "state"), np.random.default_rng(0)
    rows = [
        {"event_id": at, "user_id": at % 120, "item_id": at % 7, "tab": 1, "time": START + 200_000 + at}
        | {"recall_score": 1.0, "source": source, "click": int(random.random() < (0.9 if source == "editors" else 0.1))}
        for at, source in enumerate(random.choice(["editors", "ads"], 3000).tolist())
    ]
    items = {"item_id": [4, 4], "source": ["editors", "ads"]}
    with pytest.raises(RequestError, match="never stored"):
        live.writer.put("item", [{"item_id": 4, "source": "editors"}])
    live.send(*rows[:70])
    live.version.latest()
    told = live.version.rank(ScoreRequest.of({"items": items, "explain": True})).explanation["items"]
    assert sum(each["values"]["source_rate"]["views"] for each in told) == 10

    run = Run.load(folder / "run")
    events = read_events(Bundle(folder / "bundle").spec, {}, rows)
    events = events.with_columns(run.snapshot.completed(events.columns))
    model, is_editors = OnlineModel.of(run, 3e-4), np.array([row["source"] == "editors" for row in rows])

    def gap():
        scores = model.score(events)
        return scores[is_editors].mean() - scores[~is_editors].mean()

    assert abs(gap()) < 0.02
    model.learn(events, 0)
    assert gap() > 0.1
