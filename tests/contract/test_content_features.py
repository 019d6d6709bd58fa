"""Vectors and text in the feature store, in every model, on every engine, and online."""

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from coldrank import Ranker
from coldrank.bundle.registry import ModelRegistry
from coldrank.encoding import RequestEncoder
from coldrank.errors import RequestError
from coldrank.features import located
from coldrank.features.values import MISSING, to_column
from coldrank.live.bodies import row_keys, row_limit
from coldrank.request import ScoreRequest
from coldrank.spec import Spec
from coldrank_export.staged import to_torch
from coldrank_training.data.dataset import load_dataset
from coldrank_training.examples.examples import Examples
from coldrank_training.fitting.distill import Teacher
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.recipe import Recipe, Setting
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.models import MODELS
from coldrank_training.online import gate
from coldrank_training.online.learner import Learner
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from coldrank_training.refit import refit
from coldrank_training.run import Run
from coldrank_training.selection.gates import mean_gates
from content_support import ITEMS, NEW_ITEMS, ROLES, START, World, content_model, drafted
from live_support import Live

WORLD = World(("vectors", "text"))
FEATURES = {
    "user": {"taste": "vector", "recent": {"history": "item_id", "length": 3}},
    "context": {"query": "vector"},
    "item": {"item_id": "category", "picture": "vector", "title": "text"},
    "cross": {name: {"similarity": ["picture", name[3:]]} for name in ("by_taste", "by_recent", "by_query")},
}


def encoded(folder, log, features=FEATURES, **files):
    pq.write_table(pa.table(log), folder / "train.parquet")
    data = {"train": "train.parquet", "label": "click"} | ROLES | files
    spec = Spec.model_validate({"data": data, "features": features, "model": {"hidden": [8]}})
    return EncodedDataset.of(spec, Examples.of(spec, load_dataset(spec, folder)), list(spec.all_features()), "cpu")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    WORLD.write(folder := tmp_path_factory.mktemp("content"), rows=10)
    log = WORLD.log(600) | {"query": list(WORLD.pictures[:600])}
    return encoded(folder, log, users="users.parquet", items="items.parquet")


def likeness(first, second, mean=None):
    mean = WORLD.pictures[:ITEMS].mean(axis=0) if mean is None else mean

    def cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    return [cosine(first, second), cosine(first - mean, second - mean), first @ second]


@pytest.mark.parametrize("users", [[4], [4, 4, 9, 9999]], ids=["a request", "rows of a log"])
@pytest.mark.parametrize("with_core", [True, False])
def test_similarities_are_those_worked_out_directly(data, monkeypatch, users, with_core):
    monkeypatch.setattr(located, "core", located.core if with_core else None)
    new, tastes, pictures = WORLD.pictures[-1], WORLD.tastes, WORLD.pictures
    columns = data.snapshot.encoder.blank(len(users)) | {
        "user_id": np.array(users)[:, None],
        "recent": np.array([[7, 9999, 8], [7, 9999, 8], [5, MISSING, MISSING], [MISSING] * 3])[: len(users)],
        "item_id": np.array([[1], [9999], [2], [3]]),
        "picture": to_column([None, None, new, None], data.spec.columns()["picture"]),
    }
    found, none, recent = data.snapshot.derived("pair", columns), [np.nan] * 3, pictures[[7, 8]].mean(axis=0)
    if len(users) == 1:
        asking = {"by_taste": [tastes[4]] * 4, "by_recent": [recent] * 4}
    else:
        asking = {"by_taste": [*tastes[users[:3]], None], "by_recent": [recent, recent, pictures[5], None]}
    for name, vectors in asking.items():
        pairs = zip(vectors, (pictures[1], None, new, pictures[3]), strict=True)
        expected = [none if first is None or second is None else likeness(first, second) for first, second in pairs]
        np.testing.assert_allclose(found[name], expected, atol=1e-4)
    assert np.isnan(found["by_query"]).all()


def test_a_logs_row_never_sees_a_later_vector(tmp_path):
    log = WORLD.log(600) | {"user_id": np.zeros(600, int)}
    tastes = [None] * 100 + [WORLD.tastes[0]] * 100 + [WORLD.tastes[1]] * 399 + [None]
    log |= {"taste": tastes, "picture": list(WORLD.pictures[log["item_id"]])}
    features = {"user": {"taste": "vector"}, "item": {"picture": "vector"}}
    data = encoded(tmp_path, log, features | {"cross": {"fit": FEATURES["cross"]["by_taste"]}})
    dots = data.snapshot.completed(data.dataset.every_row.read().columns)["fit"][:, 2]
    expected = [np.nan if a is None else a @ b for a, b in zip(tastes, log["picture"], strict=True)]
    np.testing.assert_allclose(dots, expected, rtol=1e-5)
    np.testing.assert_array_equal(data.snapshot.users.columns["taste"], WORLD.tastes[1:2])


@pytest.mark.parametrize("name", MODELS)
def test_every_model_reads_them(data, name):
    torch.manual_seed(0)
    snapshot, model = data.snapshot, MODELS[name](data.encoder).eval()
    kinds = snapshot.spec.columns()

    def logit(**values):
        columns = {name: to_column([value], kinds[name]) for name, value in ({"item_id": 1} | values).items()}
        return model(to_torch(snapshot.encoder.encode(snapshot.completed(columns), 1))).item()

    changes = {"picture": WORLD.pictures[2], "taste": WORLD.tastes[0], "query": WORLD.tastes[0], "title": "teapot"}
    assert len({logit(), *(logit(**{name: value}) for name, value in changes.items())}) == 5
    assert logit(picture=WORLD.pictures[1], title=WORLD.titles[1].upper()) == pytest.approx(logit(), abs=1e-6)


def test_limits_allow_the_longest_vector_and_refuse_a_flood(data):
    spec = data.examples.store.spec.with_lengths(dict.fromkeys(data.spec.vectors(), 4096))
    rows = [{"item_id": 1, "picture": [-1.2345678901234567e-100] * 4096}] + [{"item_id": 2}] * 4096
    assert row_keys(spec, "item", rows[:2]) == [1, 2]
    assert len(orjson.dumps(rows[0])) <= row_limit(spec, "item")
    with pytest.raises(RequestError, match="at most 4,096 rows"):
        row_keys(spec, "item", rows)


@pytest.fixture
def model(built):
    return content_model(built, "vectors", tastes=True)


@pytest.mark.slow
def test_engines_and_precisions_agree_with_the_trained_model(model, tmp_path, monkeypatch):
    run, new = Run.load(model / "run"), World(("vectors",)).items(range(ITEMS - 50, ITEMS + 50))
    columns = {name: to_column(values, run.snapshot.spec.columns()[name]) for name, values in new.items()}
    rows = run.snapshot.completed(columns | {"user_id": np.full((100, 1), 3)})
    expected = run.model.probabilities(to_torch(run.snapshot.encoder.encode(rows, 100))).detach().numpy()
    run.export(tmp_path / "int8", "int8")
    cases = [(model / "bundle", engine, 3e-3) for engine in ("native", "onnxruntime", "torch")]
    for bundle, engine, tolerance in [*cases, (tmp_path / "int8", "native", 0.05)]:
        with Ranker(bundle, device="cpu", engine=engine) as ranker, monkeypatch.context() as patch:
            assert ranker.score(user={"user_id": 3}, items=new).scores == pytest.approx(expected, abs=tolerance)
            arrays = new | {"picture": [None, *np.array(new["picture"][1:])]}
            assert ranker.score(user={"user_id": 3}, items=arrays).scores == pytest.approx(expected, abs=tolerance)
            patch.delattr(RequestEncoder, "items")  # a request by id uses the cached terms
            by_id = ranker.score(user={"user_id": 3}, items=new["item_id"][:50])
            assert by_id.scores == pytest.approx(expected[:50], abs=tolerance)


@pytest.mark.slow
def test_where_finds_words(built):
    with Ranker(content_model(built, "text", tastes=False) / "bundle", device="cpu") as ranker:
        found = ranker.score(items="all", top_k=ITEMS, where={"title": ["TEAPOT, rose", "耳机 tiny"]}).items
    wanted = ("Rosé teapot", "Tiny 无线耳机")
    assert sorted(found) == [at for at, title in enumerate(World(("text",)).titles[:ITEMS]) if title.startswith(wanted)]


@pytest.mark.slow
def test_feedback_holds_no_vectors_and_is_learned_with_the_written_ones(model, tmp_path, monkeypatch):
    live, registry = Live(model / "bundle", tmp_path / "state"), ModelRegistry.create(tmp_path / "models")
    registry.publish(model / "bundle")
    learner = Learner(model / "run", live.store, registry, Settings(label_window=0, min_events=8, full_every=10**6))
    taught, judged, learn, score_rows = [], [], OnlineModel.learn, gate.score_rows
    monkeypatch.setattr(OnlineModel, "learn", lambda self, rows, seed: taught.append(rows) or learn(self, rows, seed))
    monkeypatch.setattr(gate, "score_rows", lambda *call: judged.append(call[1]) or score_rows(*call))
    monkeypatch.setattr(gate, "_objection", lambda *_: None)
    world = World(("vectors",))
    for turn in range(2):
        picture, event = world.pictures[ITEMS + turn], {"user_id": 3, "item_id": f"new {turn}"}
        live.writer.put("item", [{"item_id": f"new {turn}", "picture": picture.tolist()}])
        times = range(START + 300_000 + 100 * turn, START + 300_100 + 100 * turn)
        live.send(*(event | {"event_id": at, "time": at, "click": at % 2} for at in times))
        assert learner.round()
        for columns in (taught[-1].columns, judged[-1]):
            assert columns["picture"].shape[1] == 1
            assert columns["taste_like_picture"][-1, 2] == pytest.approx(world.tastes[3] @ picture, rel=1e-5)
    with Ranker(registry.folder(registry.numbers()[-1]), device="cpu") as published:
        items = [{"item_id": "new 1"} | sent for sent in ({}, {"picture": picture}, {"picture": -picture})]
        stored, same, other = published.score(user={"user_id": 3}, items=items).scores
        assert (bool(published.bundle.delta), stored) == (True, pytest.approx(same, abs=1e-4))
        assert stored != pytest.approx(other, abs=0.01)
    live.version.latest()
    reply = live.version.rank(ScoreRequest.of({"user": {"user_id": 3}, "items": ["new 1"], "explain": True})).reply()
    [item] = orjson.loads(orjson.dumps(reply["explain"]))["items"]
    assert item["values"]["picture"] == pytest.approx(picture.tolist(), rel=1e-3)
    assert item["values"]["recent_item_id_like_picture"]["cosine"] == pytest.approx(1)


@pytest.mark.slow
def test_selection_keeps_the_vectors_and_distillation_learns_them(tmp_path):
    spec = drafted(World(("vectors",)).write(tmp_path, rows=6000)).with_settings("train", epochs=1, l2=20)
    with Trainer(quiet=True) as trainer:
        recipe = Recipe(spec, load_dataset(spec, tmp_path), torch.device("cpu"), trainer)
        data = recipe.encode("cold")
        ranked = list(mean_gates(data, 20, trainer.run))
        assert "taste_like_picture" in ranked[:2]
        [fit] = recipe.run([recipe.job(data, "cold", Setting(20))])
        smaller = recipe.encode("cold", ["taste_like_picture"])
        job = recipe.distillation_job(smaller, MODELS["cold"](smaller.encoder), Teacher.of("", data, [fit]), 20, "")
        assert recipe.run([job])[0].valid.gauc > 0.7


@pytest.mark.slow
def test_a_log_of_positives_ranks_new_items_by_their_vectors(tmp_path):
    world = World(("vectors",))
    options, log = world.write(tmp_path, rows=10, tastes=False), pa.table(world.log(6000))
    pq.write_table(log.filter(np.asarray(log["click"]) > 0).drop_columns("click"), options["train"])
    spec = drafted(options | {"label": None}).with_settings("train", epochs=1)
    with Trainer(quiet=True) as trainer:
        recipe = Recipe(spec, load_dataset(spec, tmp_path), torch.device("cpu"), trainer)
        run = refit(recipe, recipe.train("cold", quick=True))
    new = {
        name: to_column(each, spec.columns()[name])
        for name, each in world.items(range(ITEMS, len(world.titles))).items()
    }

    def score(user):
        rows = run.snapshot.completed(new | {"user_id": np.full((NEW_ITEMS, 1), user)})
        return run.model.probabilities(to_torch(run.snapshot.encoder.encode(rows, NEW_ITEMS))).detach().numpy()

    assert world.share_of_gap(score) > 0.5
