"""What a release stored opens in every later one.

Each archive under `formats/` holds a simulated run, its bundle, a MODELS folder with a learner's checkpoint, a live
state, and the scores that they gave. From format 4 on, there is also the run and bundle of a feed.
Never replace one. For a new format version, add another:
`PYTHONPATH=tests python tests/contract/test_formats.py tests/contract/formats/v5.tar.xz`.
"""

import base64
import json
import lzma
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from coldrank import Ranker
from coldrank.bundle.registry import ModelRegistry
from coldrank.live import checkpoints
from coldrank.spec import Spec, load_spec
from coldrank_export.checks import encoded
from coldrank_training.online.learner import Learner
from coldrank_training.online.settings import Settings
from coldrank_training.online.state import LearnerState
from coldrank_training.run import Run
from feed_support import OBJECTIVES, with_outcomes, write_feed
from live_support import Live, RedisServer, event, taste
from support import coldrank, train_quickly
from timed_support import write_timed_log

FORMATS = Path(__file__).with_name("formats")
ITEMS = [0, 1, 2, 3, "hit", "new", "never seen"]


def observed(folder):
    run = Run.load(folder / "run")
    with torch.no_grad():
        log = run.holdouts["test"]
        trained = run.model.probabilities(encoded(run.snapshot, log.columns, len(log)))[:20]
    number, _ = (registry := ModelRegistry(folder / "models")).current()
    live, learned = Live(folder / "bundle", folder / "state"), Live(registry.folder(number), folder / "state")
    return {
        "spec": [len(load_spec(folder / "spec.yaml").all_features())],
        "run": trained.tolist(),
        "bundle": Live(folder / "bundle", folder / "empty").rank(ITEMS).scores.tolist(),
        "state": [*live.rank(ITEMS).scores.tolist(), live.rank(ITEMS).unknown_items, *live.send(event("last", 1))],
        "models": [number, *learned.rank(ITEMS).scores.tolist()],
        "checkpoint": [LearnerState.latest(folder / "models/.learner", "*").record.seen],
    } | (observed_feed(folder / "feed") if (folder / "feed").exists() else {})


def observed_feed(folder):
    run, items = Run.load(folder / "run"), {"item_id": [1, 2, 900], "source": ["s1", "s2", None], "score": [0.1, 2, 1]}
    items |= {"title": [None, None, "Crème w3"], "picture": [None, None, [1, 0, 2]]}
    with torch.no_grad(), Ranker(folder / "bundle") as ranker:
        trained = run.model.probabilities(
            encoded(run.snapshot, run.holdouts["test"].columns, len(run.holdouts["test"]))
        )
        served = ranker.score(user={"user_id": 3}, items=items).predictions
    units = np.array([1, 1, 100])
    return {
        "feed's run": (trained[:5].numpy() / units).ravel().tolist(),
        "feed's bundle": (served / units).ravel().tolist(),
    }


@pytest.mark.parametrize("archive", sorted(FORMATS.glob("*.tar.xz")), ids=lambda p: p.name)
def test_it_opens_and_scores_as_it_did(archive, tmp_path):
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    for name, at in (("state", 3), ("models", 4)):  # the deleted item, which format 1's release went on scoring
        expected[name][at] = 0
    assert observed(tmp_path) == {name: pytest.approx(values, abs=1e-3) for name, values in expected.items()}


def test_a_state_that_version_1_wrote_in_redis(tmp_path):
    """The file has every key of that Redis, and what the bundle of `v1.tar.xz` then scored."""
    with tarfile.open(FORMATS / "v1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    stored = json.loads(lzma.decompress((FORMATS / "v1-redis.json.xz").read_bytes()))
    with RedisServer(tmp_path / "redis") as server:
        for key, dump in stored["keys"].items():
            server.client.restore(key, 0, base64.b64decode(dump))
        live = Live(tmp_path / "bundle", server.url)
        assert live.rank(ITEMS).scores.tolist() == pytest.approx(stored["scores"], abs=1e-3)
        assert live.send(event("last", 1), {"event_id": "waiting", "click": 1}, event("another")) == (1, 1, 1)
        clicks, views = stored["user_rate"]
        assert Live(tmp_path / "bundle", server.url).inputs()["user_rate"] == [clicks + 1, views + 1]


def test_a_learner_goes_on_from_what_version_1_wrote(tmp_path):
    with tarfile.open(FORMATS / "v1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    live, registry = Live(tmp_path / "bundle", tmp_path / "state"), ModelRegistry(tmp_path / "models")
    learner = Learner(tmp_path / "run", live.store, registry, Settings(label_window=0))
    snapshot = learner.features.snapshot
    [tie] = snapshot.ties["user_rate"].tables
    assert (snapshot.totals("user_rate", tie.index.keys) - tie.columns["before"])[:, 1].tolist() == [1]
    live.send(*(row | {"click": 1} for row in taste(300, "new")))
    assert learner.round()
    mine, servers = (
        each.snapshot.merged_counts() for each in (learner.features.caught_up(live.store), live.version.latest())
    )
    assert mine["user_rate"].totals.sum(axis=0).tolist() == servers["user_rate"].totals.sum(axis=0).tolist()


def write_feed_model(folder):
    log = with_outcomes(150)
    users, items, rows = log["user_id"], log["item_id"], np.arange(len(log["page"]))
    log |= {"slot": rows % 8, "source": [f"s{row % 3}" for row in rows], "score": np.sin(rows) + log["click"]}
    log |= {
        "title": [f"crème w{item % 5}" for item in items],
        "picture": list(np.c_[items % 2, items % 3, items % 7] / 2),
    }
    log |= {"wish": list(np.c_[users % 3, users % 2, users % 5] + 0.5)}
    path = write_feed(folder, log, {"label": ["click", "buy", "watch"], "objectives": OBJECTIVES, "position": "slot"})
    spec = load_spec(path).with_settings("model", embedding_size=2, hidden=[4]).model_dump()
    spec["features"]["user"]["wish"] = "vector"
    spec["features"]["item"] |= {"title": "text", "picture": "vector"}
    spec["features"]["candidate"] = {"source": "category", "score": "number"}
    spec["features"]["cross"] = {"likeness": {"similarity": ["wish", "picture"]}}
    run = train_quickly(path, spec=Spec.model_validate(spec))
    run.save(folder / "run")
    run.export(folder / "bundle")


def write_archive(path):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spec_path = write_timed_log(folder, rows=1500, users=20, items=30)
        run = train_quickly(spec_path, spec=load_spec(spec_path).with_settings("model", embedding_size=2, hidden=[4]))
        run.save(folder / "run")
        run.export(folder / "bundle")
        live = Live(folder / "bundle", folder / "state")
        live.send(*taste(600))
        places = [folder / "run", "--state", folder / "state", "-o", folder / "models", "--log", folder / "log.jsonl"]
        for turn in range(2):  # a full version, and then a delta for a taste that has reversed
            rows = taste(600 + 900 * turn, f"turn {turn} ", seed=1 + turn)
            rows = (row | {"tab": 0, "page": row["event_id"], "click": row["click"] ^ turn} for row in rows)
            (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
            learned = coldrank("learn", *places, "--learning-rate", 0.01, "--full-every", 10**6)
            assert learned.returncode == 0, learned.stderr
        assert ModelRegistry(folder / "models").current()[1].delta
        checkpoints.save(live.version.latest(), live.store)
        live.writer.put("item", [{"item_id": "new", "price": 2, "genres": "g1|g2"}, {"item_id": 1, "price": None}])
        live.writer.delete("item", 3)
        live.send(event("last", 1))
        write_feed_model(folder / "feed")
        (folder / "expected.json").write_text(json.dumps(observed(folder)))
        with tarfile.open(path, "x:xz") as file:
            for part in ("spec.yaml", "run", "bundle", "models", "state", "feed/run", "feed/bundle", "expected.json"):
                file.add(folder / part, part)


if __name__ == "__main__":
    write_archive(sys.argv[1])
