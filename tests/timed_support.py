"""Small simulated logs whose specs have every timed feature and a request id, with a label or of positives."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from live_support import LATER
from support import train_quickly, write_small_log

TIMED = {
    "user": {"activity": {"counter": ["user_id"], "half_lives": ["10m", "1d"]}},
    "context": {"hour": {"clock": "hour"}},
    "item": {"trend": {"counter": ["item_id"], "half_lives": ["10m"]}, "days": {"since": "listed"}},
    "cross": {
        "repeats": {"counter": ["user_id", "item_id"], "half_lives": ["1h"]},
        "tastes": {"counter": ["user_id", "genres"], "half_lives": ["1h"]},
        "by_tab": {"counter": ["tab", "item_id"], "half_lives": ["1h"]},
        "goes_with": {"related": "item_id", "length": 6},
    },
}


def write_timed_log(folder, *, label=True, rows=3000, users=30, items=150):
    """Returns the spec's path."""
    path = write_small_log(folder, rows, users, items)
    log, table = pq.read_table(folder / "log-000.parquet"), pq.read_table(folder / "items.parquet")
    log = log.append_column("page", pa.array(np.arange(rows) // 50))
    pq.write_table(log if label else log.filter(log["click"].to_numpy() > 0), folder / "log-000.parquet")
    listed = [datetime(2025, 12, 1) + timedelta(hours=at) for at in range(items)]
    pq.write_table(table.append_column("listed", pa.array(listed)), folder / "items.parquet")
    spec = yaml.safe_load(path.read_text())
    spec["data"] |= {"request_id": "page"} | ({} if label else {"label": None, "ignore": ["click"]})
    spec["features"] = {section: features | TIMED[section] for section, features in spec["features"].items()}
    spec["train"]["epochs"] = 2
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    return path


def timed_model(built, *, label):
    """A folder with a `run` and its `bundle`."""

    def make(folder):
        run = train_quickly(write_timed_log(folder, label=label))
        run.save(folder / "run")
        run.export(folder / "bundle")

    return built("timed" if label else "positives", make)


def feed(count, *, label=True, prefix="e", start=0, seed=0):
    """Pages of five events, ten seconds apart."""
    random, rows = np.random.default_rng(seed), []
    for at in range(count):
        page = at // 5
        row = {"event_id": f"{prefix}{at}", "user_id": page * 7 % 30, "item_id": int(random.integers(150))}
        row |= {"tab": page % 4, "page": f"{prefix}{page}", "time": LATER + start + 10 * page}
        rows.append(row | {"click": int(random.random() < 0.4)} if label else row)
    return rows
