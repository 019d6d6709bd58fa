"""Trains, exports and serves a model whose item table is past ONNX's 2 GB: python benchmarks/large_tables.py FOLDER

It needs about 20 GB of memory and 20 GB of disk.
"""

import sys
from pathlib import Path

import duckdb
import orjson
import torch

from coldrank.bench.server import serving
from coldrank.features.values import take
from coldrank.spec import Spec
from coldrank_export.checks import encoded
from coldrank_training.data.dataset import load_dataset
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer

ITEMS, SIZE = 1_100_000, 512


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", f"range({ITEMS})"), ("valid", f"range(0, {ITEMS}, 997)")):
        log = f"select range % 50 as user_id, range as item_id, range % 3 = 0 as label from {rows}"
        duckdb.sql(log).write_parquet(str(folder / f"{name}.parquet"))
    files = {"train": "train.parquet", "valid": "valid.parquet"}
    spec = Spec.model_validate(
        {
            "data": files | {"user_id": "user_id", "item_id": "item_id", "label": "label"},
            "features": {"user": {"user_id": "category"}, "item": {"item_id": "category"}},
            "model": {"embedding_size": SIZE, "hidden": [8]},
            "train": {"epochs": 1, "min_count": 1, "l2": 0, "batch_size": 100_000},
        }
    )
    with Trainer() as trainer:
        run = Recipe(spec, load_dataset(spec, folder), torch.device("cpu"), trainer).train("dnn", quick=True)
    run.optimizer.clear()
    run.export(folder / "bundle", "fp32")
    largest = max(file.stat().st_size for file in (folder / "bundle").glob("*.data"))
    last = take(run.holdouts["valid"].columns, slice(-1, None))  # its row lies past the table's first 2 GiB
    with serving(folder / "bundle") as server, torch.no_grad():
        user, item = (int(last[name][0, 0]) for name in ("user_id", "item_id"))
        _, reply = server.call("/score", orjson.dumps({"user": {"user_id": user}, "items": [item]}))
        expected = float(run.model.probabilities(encoded(run.snapshot, last, 1)))
    print(f"A table of {largest / 1e9:.2f} GB. Served: {orjson.loads(reply)['scores'][0]:.6f}; torch: {expected:.6f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
