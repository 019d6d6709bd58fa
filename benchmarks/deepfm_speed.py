"""Rows a second in one fit of DeepFM, ours beside deepctr-torch's: python benchmarks/deepfm_speed.py FOLDER

Both get the same simulated rows, features, widths, batches and machine, for one epoch, on the same torch. The peer is
installed into FOLDER. Neither's time includes reading or encoding; ours includes its two checks on validation rows.
"""

import argparse
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from coldrank.bench.tables import markdown
from coldrank.spec import Spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import Dataset
from coldrank_training.data.simulate import SPEC, Simulation
from coldrank_training.fitting.recipe import DEFAULT_L2, Recipe, Setting
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.metrics import Evaluator

PEER = ["deepctr-torch==0.3.0", "tqdm"]
HIDDEN, SIZE = (256, 128, 64), 16


def ours(spec: Spec, dataset: Dataset) -> tuple[float, float]:
    """Seconds, and the validation AUC."""
    with Trainer(quiet=True) as trainer:
        recipe = Recipe(spec, dataset, torch.device("cpu"), trainer)
        job = recipe.job(recipe.encode("deepfm"), "deepfm", Setting(DEFAULT_L2))
        started = time.perf_counter()
        [fit] = recipe.run([job])
        return time.perf_counter() - started, fit.valid.auc


def theirs(spec: Spec, dataset: Dataset) -> tuple[float, float]:
    """At its fastest: fused Adam, no penalty, no metrics and no validation."""
    sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)  # it would go online
    from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import DeepFM

    train, features, x = dataset.train.read(), [], {}
    for name, column in spec.columns().items():
        values = np.concatenate([train.columns[name], dataset.valid.columns[name]])
        if column.kind == "number":
            features.append(DenseFeat(name))
            x[name] = (values - values.mean()) / values.std()
        else:
            distinct, codes = np.unique(values, return_inverse=True)
            feature, x[name] = SparseFeat(name, len(distinct) + 1, SIZE), codes.reshape(values.shape) + 1
            features.append(VarLenSparseFeat(feature, values.shape[1]) if column.kind == "list" else feature)
    model = DeepFM(features, features, dnn_hidden_units=HIDDEN, l2_reg_linear=0, l2_reg_embedding=0)
    model.regularization_weight.clear()
    model.compile(torch.optim.Adam(model.parameters(), spec.train.learning_rate, fused=True), "binary_crossentropy")
    known, held = ({n: a[rows].astype(np.float32) for n, a in x.items()} for rows in np.s_[: len(train), len(train) :])
    with redirect_stdout(sys.stderr):
        started = time.perf_counter()
        model.fit(known, train.labels, spec.train.batch_size, verbose=0)
        seconds = time.perf_counter() - started
    return seconds, Evaluator.of(dataset.valid, spec).auc(model.predict(held, 4096)[:, 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=600_000)
    options = parser.parse_args()
    if not (peer := options.folder / "peer").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", peer, *PEER], check=True)
    sys.path.append(str(peer))
    Simulation(options.rows, options.rows // 40, options.rows // 100).write(options.folder / "log")
    features = {section: own for section, own in SPEC["features"].items() if section != "cross"}
    spec = Spec.model_validate(SPEC | {"features": features, "model": {"embedding_size": SIZE, "hidden": HIDDEN}})
    dataset = load_dataset(spec, options.folder / "log")
    ours(spec.with_settings("train", epochs=1, batch_size=len(dataset.train) // 20), dataset)  # torch's lazy imports
    rows = []
    for batch in (256, 1024, 4096):
        own = spec.with_settings("train", epochs=1, batch_size=batch)
        (seconds, auc), (peer_seconds, peer_auc) = ours(own, dataset), theirs(own, dataset)
        rate, peer_rate = (len(dataset.train) / each for each in (seconds, peer_seconds))
        figures = (f"{rate:,.0f}", f"{auc:.4f}", f"{peer_rate:,.0f}", f"{peer_auc:.4f}")
        rows.append([f"{batch:,}", *figures, f"{rate / peer_rate:.1f}x"])
    print(markdown(("Batch", "coldrank, rows/s", "AUC", "deepctr-torch, rows/s", "AUC", "Ratio"), rows))


if __name__ == "__main__":
    main()
