"""Bundles of the reference workload: python load_tests/reference.py FOLDER [NAME...] [--rebuild]

The values are simulated and the weights are random, so these bundles are good for timing and for nothing else.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from candidate_workload import with_candidate_values
from content_workload import with_vectors
from timed_workload import with_timed_features
from workload import Workload

from coldrank.bundle.card import Precision
from coldrank.features.values import take

if TYPE_CHECKING:
    from coldrank_export.writer import Holdout
    from coldrank_training.models.network import Network


@dataclass(frozen=True)
class Variant:
    model: str = "cold"
    hidden: tuple[int, ...] = (256, 128, 64)
    precision: Precision = "fp16"
    catalog: int = 200_000
    timed: bool = False  # with the features of `timed_workload`
    candidates: bool = False  # with those of `candidate_workload`
    vectors: bool = False  # with those of `content_workload`


VARIANTS = {
    "cold": Variant(),
    "cold-fp32": Variant(precision="fp32"),
    "cold-int8": Variant(precision="int8"),
    "cold-64-32": Variant(hidden=(64, 32)),
    "cold-paper": Variant(hidden=(1024, 512, 256, 128, 64)),
    "two-tower": Variant(model="two-tower"),
    "cold-2m": Variant(catalog=2_000_000),
    "cold-2k": Variant(catalog=2000),  # next to no catalog, to tell a worker's own memory from the catalog's
    "cold-10k": Variant(catalog=10_000),
    "cold-100k": Variant(catalog=100_000),
    "cold-100k-vectors": Variant(catalog=100_000, vectors=True),
}
VARIANTS |= {
    f"{name}-timed": replace(VARIANTS[name], timed=True) for name in ("cold", "cold-64-32", "cold-10k", "cold-100k")
}
VARIANTS |= {f"{name}-candidates": replace(VARIANTS[name], candidates=True) for name in ("cold", "cold-64-32")}


def network(variant: Variant) -> tuple["Network", Workload]:
    """The same weights on every call, spread widely enough that every feature moves the score."""
    import torch

    from coldrank_training.models import MODELS

    kind = MODELS[variant.model]
    workload = Workload.draw(variant.hidden, variant.catalog, kind.reads_crosses)
    workload = with_timed_features(workload) if variant.timed else workload
    workload = with_candidate_values(workload) if variant.candidates else workload
    workload = with_vectors(workload) if variant.vectors else workload
    torch.manual_seed(0)
    model = kind(workload.snapshot.encoder).eval().requires_grad_(False)
    for table in (pooled.table for pooled in model.pooled()):
        table[:-1].normal_(0, 0.3)  # the last row of the crosses' table stays zero
    return model, workload


def _validation(model: "Network", workload: Workload, count: int = 30_000) -> "Holdout":
    """Rows for int8's scales, with clicks drawn from the model's own scores."""
    from coldrank.events.batch import Events
    from coldrank_export.checks import encoded
    from coldrank_export.writer import Holdout
    from coldrank_training.metrics import Evaluator

    random = np.random.default_rng(0)
    columns = take(workload.users.columns, random.integers(100, size=count))
    columns |= take(workload.items.columns, random.integers(len(workload.items.ids), size=count))
    scores = model.probabilities(encoded(workload.snapshot, columns, count)).numpy()
    log = Events.of(columns, (random.random(count) < scores).astype(np.float32))
    return Holdout(columns, count, Evaluator.of(log, workload.snapshot.spec))


def build(folder: Path, name: str, *, rebuild: bool = False) -> Path:
    """The bundle `folder / name`, built unless it is there."""
    path, variant = Path(folder, name), VARIANTS[name]
    if rebuild or not path.exists():
        from coldrank_export.writer import write_bundle

        model, workload = network(variant)
        holdouts = {"valid": _validation(model, workload)} if variant.precision == "int8" else {}
        write_bundle(path, variant.model, model, workload.snapshot, workload.sample, holdouts, variant.precision)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"{', '.join(VARIANTS)} (default: all)")
    parser.add_argument("--rebuild", action="store_true", help="Replace those that are there, after a change to export")
    options = parser.parse_args()
    if unknown := set(options.names) - set(VARIANTS):
        parser.error(f"no bundle is named {min(unknown)}; choose from {', '.join(VARIANTS)}")
    for name in options.names or VARIANTS:
        print(build(options.folder, name, rebuild=options.rebuild), flush=True)


if __name__ == "__main__":
    main()
