"""The figures of `coldrank evaluate` are those of a real server, with and without feedback. The logs are simulated."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from coldrank.bundle.bundle import Bundle
from support import invoke, serving

pytestmark = pytest.mark.slow
BENCHMARK = Path(__file__).parents[2] / "benchmarks/accuracy.py"
START, ITEMS, USERS, SHOWN = 1_700_000_040, 300, 80, 8
TOKEN = {"Authorization": "Bearer secret"}


def save(folder, log, requests):
    """`requests` numbers the rows, and says where the splits are."""
    folder.mkdir(parents=True)
    table = pa.table(log | {"time": pa.array(log["time"], pa.timestamp("s"))})
    splits = np.digitize(requests / requests.max(), [0.8, 0.9])
    for number, name in enumerate(("train", "valid", "test")):
        pq.write_table(table.filter(splits == number), folder / f"{name}.parquet")


def write_news(folder):
    """A request every 10 minutes. Each item is hot for some hours, which only its fresh counters can tell."""
    random, requests = np.random.default_rng(0), np.arange(1500).repeat(SHOWN)
    items = np.concatenate([random.choice(16, SHOWN, replace=False) + at // 60 * 8 for at in range(1500)])
    is_hot = (random.random((ITEMS, 60)) < 0.3)[items, requests // 30]
    log = {"request_id": requests, "user_id": random.integers(USERS, size=1500)[requests], "item_id": items}
    log |= {"time": START + 600 * requests, "label": (random.random(len(items)) < 0.05 + 0.6 * is_hot).astype(int)}
    save(folder, log, requests)


def write_shop(folder):
    """Users mostly buy their own few items again. The last user is new in the test rows."""
    random, rows = np.random.default_rng(0), np.arange(5000)
    users = np.where(rows > 4990, USERS, random.integers(USERS, size=len(rows)))
    own = random.integers(ITEMS, size=(USERS + 1, 6))[users, random.integers(6, size=len(rows))]
    items = np.where(random.random(len(rows)) < 0.6, own, (ITEMS * random.random(len(rows)) ** 2).astype(int))
    save(folder, {"user_id": users, "item_id": items, "time": START + 1200 * rows}, rows)


def benchmarked(built, name, write):
    """The test rows, the bundle, and the benchmark's figures for it."""

    def make(folder):
        write(folder / "data")
        options = [folder / "data", folder / "out", "--quick", "--seeds", "0", "--models", "cold"]
        subprocess.run([sys.executable, BENCHMARK, *options], check=True)

    folder = built(name, make)
    figures = json.loads((folder / "out/cold-0/result.json").read_text())["figures"]
    means = {name: np.average(values, weights=weights) for name, (_, values, weights) in figures.items()}
    return folder / "data/test.parquet", folder / "out/cold-0/bundle", means


def evaluated(bundle, log, *options):
    return json.loads(invoke("evaluate", bundle, "--log", log, "--json", *options).stdout)


def events_of(log):
    rows = pq.read_table(log).to_pylist()
    return [row | {"event_id": at, "time": row["time"].isoformat()} for at, row in enumerate(rows)]


def test_the_auc_within_a_request(built):
    log, bundle, served = benchmarked(built, "news-benchmark", write_news)
    frozen, live = evaluated(bundle, log), evaluated(bundle, log, "--replay")
    assert frozen["request_auc"] == pytest.approx(served["Request AUC, frozen"], abs=0.01)
    assert live["request_auc"] == pytest.approx(served["Request AUC, live"], abs=0.01)
    assert live["request_auc"] > frozen["request_auc"] + 0.1
    assert live["popularity"]["request_auc"] > frozen["popularity"]["request_auc"]
    late = evaluated(bundle, log, "--replay", "--delay", "2w")
    assert late["request_auc"] == pytest.approx(frozen["request_auc"])

    events, aucs = events_of(log), []
    with serving(bundle) as client:
        for rows in (events[at : at + SHOWN] for at in range(0, len(events), SHOWN)):
            body = {"user": {"user_id": rows[0]["user_id"]}, "items": [row["item_id"] for row in rows]}
            scores = client.post("/score", json=body | {"time": rows[0]["time"]}).json()["scores"]
            if len(set(labels := [row["label"] for row in rows])) == 2:
                aucs.append(roc_auc_score(labels, scores))
    assert served["Request AUC, frozen"] == pytest.approx(np.mean(aucs))


def test_recall_and_ndcg_over_the_catalog(built, tmp_path):
    log, bundle, served = benchmarked(built, "shop-benchmark", write_shop)
    frozen, live = evaluated(bundle, log), evaluated(bundle, log, "--replay")
    assert (frozen["auc"], frozen["logloss"], frozen.get("warnings")) == (None, None, None)
    assert frozen["recall_at_100"] == pytest.approx(served["Recall at 100"])
    assert frozen["ndcg_at_10"] == pytest.approx(served["NDCG at 10"])
    assert frozen["ndcg_at_10"] > 3 * frozen["popularity"]["ndcg_at_10"]

    events, ndcgs, seen = events_of(log), [], {USERS}
    with serving(bundle, "--state", tmp_path, env={"COLDRANK_TOKEN": "secret"}) as client:
        for event in events:  # each is more than the delay after the last
            if (user := event["user_id"]) not in seen:
                seen.add(user)
                body = {"user": {"user_id": user}, "items": "all", "top_k": ITEMS, "time": event["time"]}
                ranked = client.post("/score", json=body).json()["items"]
                chosen = [other["item_id"] for other in events if other["user_id"] == user]
                ndcgs.append(ndcg_score([np.isin(ranked, chosen)], [-np.arange(len(ranked))], k=10))
            assert client.post("/feedback", json={"events": [event]}, headers=TOKEN).status_code == 200
    assert live["catalog"]["users"] == len(ndcgs)
    assert live["ndcg_at_10"] == pytest.approx(np.mean(ndcgs), abs=0.002)


def test_a_model_that_does_not_fit_the_log_gets_a_warning(built, tmp_path):
    log, bundle, _ = benchmarked(built, "shop-benchmark", write_shop)
    table, activity = pq.read_table(log), Bundle(bundle).snapshot.activity
    bestsellers = pa.array(np.resize(activity.items[np.argsort(-activity.totals[:, 2])[:3]], len(table)))
    pq.write_table(table.set_column(1, "item_id", bestsellers), tmp_path / "log.parquet")
    done = invoke("evaluate", bundle, "--log", tmp_path / "log.parquet")
    assert "Warning: the model ranks the whole catalog worse than popularity" in done.stderr
    assert "popularity" in done.stdout
    assert "logloss" not in done.stdout
