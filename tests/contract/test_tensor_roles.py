"""Export and the engines go by what a tensor declares, and not by its name."""

import tarfile
from pathlib import Path

import pytest

from coldrank import Ranker
from coldrank_export.staged import Staged
from coldrank_export.writer import write_bundle
from coldrank_training.run import Run

ENGINES = ("native", "onnxruntime", "torch")
REQUESTS = [{"user": {"user_id": 3}, "items": items} for items in ([0, 1, 2, 3], [{"item_id": "new", "price": 2}])]


class Misnamed(Staged):
    """A model whose user stage names its outputs `item_...`, and whose item stage names them `user_...`."""

    def __init__(self, model):
        super().__init__()
        self.model, self.calibration = model, model.calibration

    def user(self, x):
        return {f"item_{name}": tensor for name, tensor in self.model.user(x).items()}

    def item(self, x):
        return {f"user_{name}": tensor for name, tensor in self.model.item(x).items()}

    def pair(self, x):
        names = ("item_user_hidden", "item_user_vector", "user_item_hidden", "user_item_vector")
        return self.model.pair(x | {name[5:]: x[name] for name in names})


def scores(bundle, engine):
    with Ranker(bundle, device="cpu", engine=engine) as ranker:
        assert ranker.engine.name == engine
        return [score for request in REQUESTS for score in ranker.score(**request).scores.tolist()]


@pytest.mark.slow
def test_misleading_names_change_no_score(run_path, bundle_path, tmp_path):
    run = Run.load(run_path)
    misnamed = write_bundle(tmp_path / "bundle", "cold", Misnamed(run.model), run.snapshot, run.sample, {})
    for engine in ENGINES:
        assert scores(misnamed, engine) == pytest.approx(scores(bundle_path, engine), abs=1e-4)


def test_a_bundle_that_declares_no_roles_runs_on_every_engine(tmp_path):
    with tarfile.open(Path(__file__).with_name("formats") / "v1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    first, *others = (scores(tmp_path / "bundle", engine) for engine in ENGINES)
    assert others == [pytest.approx(first, abs=1e-3)] * 2
