"""From `init`'s own spec, models learn the trends and repeats that are planted in simulated logs."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from coldrank import Ranker
from coldrank.spec import Data, is_timed
from coldrank_training.data.draft import draft_spec
from support import OTHER_MODELS, train_quickly
from timed_support import write_timed_log

START, DAY = int(datetime(2026, 3, 2, tzinfo=UTC).timestamp()), 86_400


def drafted(folder, log, valid=None, **roles):
    for name, rows in {"log": log, "valid": valid}.items():
        if rows:
            pq.write_table(pa.table(rows), folder / f"{name}.parquet")
    data = Data(
        train="log.parquet", valid=valid and "valid.parquet", user_id="user", item_id="item", time="at", **roles
    )
    return draft_spec(data, folder).spec.with_settings("model", hidden=(32, 16)).with_settings("train", epochs=4)


def timed(spec):
    return {name: feature for name, feature in spec.all_features().items() if is_timed(feature)}


def news(requests=4000, *, items="replaced"):
    """Ten days of pages of six items. Each item has its own appeal, and lives for a day, or stays, or has moods."""
    random = np.random.default_rng(0)
    times = np.sort(random.integers(10 * DAY, size=requests)).repeat(6)
    shown = np.concatenate([random.choice(20, 6, replace=False) for _ in range(requests)])
    shown += times * 20 // DAY if items == "replaced" else 0
    appeal = random.normal(-1.5, 1.2, (300, 11))[shown, times // DAY if items == "moody" else 0]
    clicks = random.random(len(shown)) < 1 / (1 + np.exp(-appeal))
    users = random.integers(2000, size=requests).repeat(6)
    return {"page": np.arange(requests).repeat(6), "user": users, "item": shown, "at": START + times, "click": clicks}


def orders():
    """Half of a user's orders are of five favourites, and the others of any item on their own shelf of ten."""
    random = np.random.default_rng(0)
    users, favourites = random.integers(300, size=6000), random.integers(1000, size=(300, 5))
    items = np.where(
        random.random(6000) < 0.5,
        favourites[users, random.integers(5, size=6000)],
        users % 10 * 40 + random.integers(40, size=6000),
    )
    return {"user": users, "item": items, "at": START + np.sort(random.integers(100 * DAY, size=6000))}


@pytest.mark.parametrize(("items", "proposed"), [("replaced", True), ("moody", True), ("steady", False)])
def test_init_proposes_an_items_trend_where_items_change(tmp_path, items, proposed):
    features = timed(drafted(tmp_path, news(items=items), label="click", request_id="page"))
    assert ("item_trend" in features) == proposed
    assert features["user_activity"].half_lives == ("30m", "3h", "1d", "7d")
    assert {"hour_of_day", "user_by_item"} <= features.keys()


def test_init_proposes_nothing_timed_for_a_split_that_is_not_by_time(tmp_path):
    log = news()
    train, valid = ({name: values[log["page"] % 2 == half] for name, values in log.items()} for half in (0, 1))
    assert timed(drafted(tmp_path, train, valid, label="click", request_id="page")) == {}


@pytest.mark.slow
def test_a_model_ranks_new_items_by_their_trend_and_ages_gracefully(tmp_path):
    spec = drafted(tmp_path, log := news(), label="click", request_id="page")
    run = train_quickly(tmp_path / "spec.yaml", spec=spec)
    assert run.summary.quality["test"].request_auc > 0.62 > 0.55 > run.summary.popularity["test"].request_auc
    end = run.snapshot.newest // 10**6
    soon = (log["at"] > end) & (log["at"] < end + DAY // 6)
    with Ranker(run.export(tmp_path / "bundle"), device="cpu") as ranker:
        scores = {
            later: ranker.score(items=log["item"][soon].tolist(), time=end + later * DAY).scores
            for later in (0, 20, 29)
        }
    assert min(roc_auc_score(log["click"][soon], each) for each in scores.values()) > 0.65
    assert scores[20].mean() == pytest.approx(log["click"].mean(), rel=0.5)
    assert scores[20] == pytest.approx(scores[29], abs=1e-6)


@pytest.mark.slow
def test_on_orders_cold_finds_repeats_and_related_items_that_a_two_tower_misses(tmp_path):
    spec = drafted(tmp_path, orders())
    assert {"user_by_item", "related_item", "item_trend"} <= timed(spec).keys()
    cold, tower = (train_quickly(tmp_path / "spec.yaml", model, spec).summary for model in ("cold", "two-tower"))
    assert cold.quality["test"].recall_at_100 > 0.8 > 0.4 > cold.popularity["test"].recall_at_100
    assert cold.quality["test"].ndcg_at_10 > tower.quality["test"].ndcg_at_10 + 0.05
    assert cold.quality["test"].calibration == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_positives_without_times_are_learned(tmp_path):
    pq.write_table(pa.table(orders()).drop_columns("at"), tmp_path / "log.parquet")
    spec = draft_spec(Data(train="log.parquet", user_id="user", item_id="item"), tmp_path).spec
    summary = train_quickly(tmp_path / "spec.yaml", spec=spec.with_settings("model", hidden=(32, 16))).summary
    assert summary.quality["test"].recall_at_100 > summary.popularity["test"].recall_at_100 + 0.15


@pytest.mark.slow
@pytest.mark.parametrize("model", OTHER_MODELS)
def test_every_model_reads_timed_features_alike_on_every_engine(tmp_path, model):
    """The export itself compares the graphs with torch."""
    bundle = train_quickly(write_timed_log(tmp_path), model).export(tmp_path / "bundle")
    moment, scores = bundle.snapshot.newest // 10**6, []
    for engine in ("auto", "onnxruntime", "torch"):
        with Ranker(bundle, device="cpu", engine=engine) as ranker:
            asked = {"user": {"user_id": 3}, "items": list(range(150))}
            scores.append([ranker.score(**asked, time=moment + later).scores for later in (0, 7200)])
    np.testing.assert_allclose(scores, [scores[0]] * 3, atol=5e-3)
    assert np.abs(np.subtract(*scores[0])).max() > 1e-4
