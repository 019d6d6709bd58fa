"""What a learner's round, and a server's swap to its version, cost as the catalog grows.

Every item has an embedding and a counter of its own, and feedback is spread evenly over the catalog, so that few events
share an item. Each size runs from one full version to the next, with the default `--full-every`. The gate does all its
work, but is made to pass every candidate. Times are CPU seconds of this one process.
"""

import gc
import time
from pathlib import Path
from unittest import mock

import common
import duckdb
import numpy as np
import torch

from coldrank.bench.tables import markdown
from coldrank.bundle.registry import ModelRegistry
from coldrank.live.bodies import read_events
from coldrank.live.opening import open_store
from coldrank.live.writer import Writer
from coldrank.ranker import Ranker
from coldrank.serving import Serving
from coldrank_training.online import gate
from coldrank_training.online.learner import Learner
from coldrank_training.online.settings import Settings

parser = common.parser(__doc__)
parser.add_argument("--items", type=int, nargs="+", default=[20_000, 200_000])
parser.add_argument("--events", type=int, default=1000, help="Of a round")
options = parser.parse_args()


def with_every_item(spec: dict, data: Path) -> None:
    """The log begins with one impression of each item, and that is enough for an embedding."""
    duckdb.execute(
        "copy (select log.* replace (items.item_id as item_id, log.time - to_seconds(items.item_id) as time,"
        " (items.item_id % 3 = 0)::int as click, items.item_id % 1000 as user_id)"
        " from (from read_parquet($log) limit 1) log, read_parquet($items) items) to $target",
        {
            "log": str(data / "log-000.parquet"),
            "items": str(data / "items.parquet"),
            "target": str(data / "log-all.parquet"),
        },
    )
    spec["train"] = {"min_count": 1, "epochs": 1, "batch_size": 4096}


def load(path: Path) -> Ranker:
    ranker = Ranker(path, threads=1)
    ranker.warm_up()
    return ranker


def cpu_seconds(work) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def cycle(items: int) -> dict[str, float]:
    run, bundle = common.built(options.folder / str(items), items, with_every_item)
    random, costs = np.random.default_rng(0), []
    with common.scratch() as (models, state):
        store, registry = open_store(state), ModelRegistry.create(models)
        registry.publish(bundle)
        serving, learner = Serving(models, load, store), Learner(run, store, registry, Settings(label_window=0))
        writer = Writer(store, serving.latest)
        while sum(not is_delta for is_delta, *_ in costs) < 2:
            rows = common.traffic(random, options.events, catalog=items)
            writer.record(read_events(serving.version.ranker.bundle.spec, {}, rows), final=True)
            seconds = cpu_seconds(learner.round), cpu_seconds(serving.follow_models)
            if not costs:  # a swap collects garbage, and a real server has none of torch's objects to go through
                gc.freeze()
            served = serving.version.ranker.bundle
            size = sum((served.folder.path / name).stat().st_size for name in served.folder.files)
            costs.append((served.delta is not None, *seconds, size / 2**20))
    deltas = np.array([each for is_delta, *each in costs if is_delta]).reshape(-1, 3)
    if not len(deltas):
        raise SystemExit(f"with {items:,} items, every round of {options.events:,} events gives a full version")
    whole = np.array([each for _, *each in costs[1:]])  # the first version pays for imports
    figures = {"Embedded item values": len(learner.online_model.encoder.vocabularies.item), "Deltas": len(deltas)}
    for at, name in enumerate(("Round, s", "Swap, s", "Version, MiB")):
        figures[f"{name}: median delta"], figures[f"{name}: last delta"] = np.median(deltas[:, at]), deltas[-1, at]
        figures[f"{name}: full"], figures[f"{name}: mean of all"] = whole[-1, at], whole[:, at].mean()
    return figures


torch.set_num_threads(1)
with mock.patch.object(gate, "_objection", return_value=None):
    results = [cycle(items) for items in options.items]
table = [
    [
        name,
        *(f"{each[name]:,}" if isinstance(first, int) else f"{each[name]:.3f}" for each in results),
        f"{results[-1][name] / first:.2f}",
    ]
    for name, first in results[0].items()
]
print(markdown(["", *(f"{items:,} items" for items in options.items), "Ratio"], table))
