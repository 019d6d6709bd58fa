"""A small simulated shop, whose ids are text and whose items have columns that are no feature."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from support import train_quickly, write_small_log

SIZE = 200


def shop_id(number):
    """Text, though most of it spells integers."""
    return f"{number}A" if number % 5 == 0 else str(number)


def write_shop(folder):
    """The files, and beside them a `run` and its `bundle`."""
    spec_path = write_small_log(folder, rows=3000, users=30, items=SIZE)
    for file in (folder / "items.parquet", *folder.glob("log-*.parquet")):
        table = pq.read_table(file)
        ids = pa.array(map(shop_id, table["item_id"].to_pylist()), pa.string())
        pq.write_table(table.set_column(table.column_names.index("item_id"), "item_id", ids), file)
    items, numbers = pq.read_table(folder / "items.parquet"), range(SIZE)
    more = {
        "in_stock": [True] * SIZE,
        "title": [None if at % 50 == 7 else f"Mug, no. {at % 40}" for at in numbers],
        "released": [datetime(2025, 1, 1) + timedelta(days=at) for at in numbers],
        "listed": [datetime(2025, 12, 1) + timedelta(hours=at) for at in numbers],
        "shops": [["north", "south", "east"][: at % 4] for at in numbers],
        "rating": np.array([at % 50 / 10 for at in numbers], np.float32),
        "size": [{"width": at} for at in numbers],
    }
    for name, values in more.items():
        items = items.append_column(name, pa.array(values))
    pq.write_table(items, folder / "items.parquet")
    spec = yaml.safe_load(spec_path.read_text())
    spec["data"]["ignore"] += ["in_stock", "title", "on_sale"]
    spec["features"]["item"]["item_rate"] = {"counter": ["item_id"]}
    spec["features"]["item"] |= {"trend": {"counter": ["item_id"], "half_lives": ["1h"]}, "days": {"since": "listed"}}
    spec["features"]["context"]["hour"] = {"clock": "hour"}
    spec["features"]["cross"]["goes_with"] = {"related": "item_id"}
    spec["train"]["epochs"] = 1
    spec_path.write_text(yaml.safe_dump(spec, sort_keys=False))
    run = train_quickly(spec_path)
    run.save(folder / "run")
    run.export(folder / "bundle")


def shop_items(folder):
    return pq.read_table(folder / "items.parquet").to_pylist()
