"""What a release stored opens in every later one.

Each archive under `formats/` holds a simulated run, its bundle, a MODELS folder with a learner's checkpoint, a live
state, and the scores that they gave. Never replace one. For a new format version, add another:
`PYTHONPATH=tests python tests/contract/test_formats.py tests/contract/formats/v4.tar.xz`.
"""

import base64
import json
import lzma
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import torch

from coldrank.bundle.registry import ModelRegistry
from coldrank.live import checkpoints
from coldrank.spec import load_spec
from coldrank_export.checks import encoded
from coldrank_training.online.learner import Learner
from coldrank_training.online.settings import Settings
from coldrank_training.online.state import LearnerState
from coldrank_training.run import Run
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


def write_archive(path):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spec_path = write_timed_log(folder, rows=1500, users=20, items=30)
        run = train_quickly(spec_path, spec=load_spec(spec_path).with_settings("model", embedding_size=2, hidden=[4]))
        run.save(folder / "run")
        run.export(folder / "bundle")
        live = Live(folder / "bundle", folder / "state")
        live.send(*taste(600))
        rows = (row | {"tab": 0, "page": row["event_id"]} for row in taste(600, seed=1))
        (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        places = [folder / "run", "--state", folder / "state", "-o", folder / "models", "--log", folder / "log.jsonl"]
        learned = coldrank("learn", *places, "--learning-rate", 0.01)
        assert learned.returncode == 0, learned.stderr
        checkpoints.save(live.version.latest(), live.store)
        live.writer.put("item", [{"item_id": "new", "price": 2, "genres": "g1|g2"}, {"item_id": 1, "price": None}])
        live.writer.delete("item", 3)
        live.send(event("last", 1))
        (folder / "expected.json").write_text(json.dumps(observed(folder)))
        with tarfile.open(path, "x:xz") as file:
            for part in ("spec.yaml", "run", "bundle", "models", "state", "expected.json"):
                file.add(folder / part, part)


if __name__ == "__main__":
    write_archive(sys.argv[1])
