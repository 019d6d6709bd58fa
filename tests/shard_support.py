"""A model with all that a shard has to get right, and the writes and requests that try it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from live_support import LATER
from support import train_quickly
from timed_support import feed, write_timed_log

USER = {"user": {"user_id": 7}, "context": {"tab": 1}}
TWINS = [f"twin {at}" for at in range(8)]  # new items with the same values, and so with equal scores
WRITTEN = [{"item_id": key, "price": 3.5, "brand": 2} for key in (*TWINS, 3, 140, 9001)]
DELETED = ["4", "141", "twin 5"]
EVENTS = feed(300)
RANK_BY = {"sum": {"click": 0.1, "buy": 5}}
FOR_ALL = [
    {"top_k": 10},
    {"top_k": 1000},
    {"top_k": 5, "where": {"price": 3.5}},
    {"top_k": 20, "where": {"price": {"max": 40}}, "exclude": [1, 149, "twin 2"]},
    {"top_k": 20, "where": {"item_id": [1, 4, 9001]}},
    {"top_k": 20, "where": {"price": -1}},
    {"top_k": 20, "time": LATER + 7200},
    {"top_k": 100, "rank_by": RANK_BY},
    {"top_k": 12, "explain": True},
]


def sharded_model(built):
    """A folder with a `bundle` of 150 items: two labels, timed features, counters, and a candidate's value."""

    def make(folder):
        path = write_timed_log(folder)
        log, spec = pq.read_table(folder / "log-000.parquet"), yaml.safe_load(path.read_text())
        noise = np.random.default_rng(0).random(len(log))
        log = log.append_column("recall_score", pa.array(noise + 0.2 * log["click"].to_numpy()))
        log = log.append_column("buy", pa.array((noise < 0.4) * log["click"].to_numpy()))
        pq.write_table(log, folder / "log-000.parquet")
        spec["features"]["item"]["item_rate"] = {"counter": ["item_id"]}
        spec["features"]["candidate"] = {"recall_score": "number"}
        spec["data"]["label"] = ["click", "buy"]
        path.write_text(yaml.safe_dump(spec, sort_keys=False))
        train_quickly(path).export(folder / "bundle")

    return built("shards", make)
