"""What a release stored opens in every later one.

Each archive under `formats/` holds a simulated run, its bundle, a MODELS folder with a learner's checkpoint, a live
state, and the scores that they gave. Never replace one. For a new format version, add another:
`PYTHONPATH=tests python tests/contract/test_formats.py tests/contract/formats/v2.tar.xz`.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import torch

from coldrank.bundle.registry import ModelRegistry
from coldrank.spec import load_spec
from coldrank_export.checks import encoded
from coldrank_training.online.checkpoint import Checkpoint
from coldrank_training.run import Run
from live_support import Live, event, taste
from support import coldrank, train_quickly, write_small_log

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
        "checkpoint": [Checkpoint.latest(folder / "models/.learner", "*").seen],
    }


@pytest.mark.parametrize("archive", sorted(Path(__file__).with_name("formats").glob("*.tar.xz")), ids=lambda p: p.name)
def test_it_opens_and_scores_as_it_did(archive, tmp_path):
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert observed(tmp_path) == {name: pytest.approx(values, abs=1e-3) for name, values in expected.items()}


def write_archive(path):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spec_path = write_small_log(folder, rows=1500, users=20, items=30)
        run = train_quickly(spec_path, spec=load_spec(spec_path).with_settings("model", embedding_size=2, hidden=[4]))
        run.save(folder / "run")
        run.export(folder / "bundle")
        live = Live(folder / "bundle", folder / "state")
        live.send(*taste(600))
        (folder / "log.jsonl").write_text("\n".join(json.dumps(row | {"tab": 0}) for row in taste(600, seed=1)))
        places = [folder / "run", "--state", folder / "state", "-o", folder / "models", "--log", folder / "log.jsonl"]
        learned = coldrank("learn", *places)
        assert learned.returncode == 0, learned.stderr
        live.writer.put("item", [{"item_id": "new", "price": 2, "genres": "g1|g2"}, {"item_id": 1, "price": None}])
        live.writer.delete("item", 3)
        live.send(event("last", 1))
        (folder / "expected.json").write_text(json.dumps(observed(folder)))
        with tarfile.open(path, "x:xz") as file:
            for part in ("spec.yaml", "run", "bundle", "models", "state", "expected.json"):
                file.add(folder / part, part)


if __name__ == "__main__":
    write_archive(sys.argv[1])
