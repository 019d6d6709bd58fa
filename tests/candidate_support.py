"""A simulated log in which a retrieval stage's score and source have known effects."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from scipy.special import expit

from support import train_quickly

USERS, ITEMS, PAGE = 120, 300, 10
SOURCES = {"friends": 0.9, "similar": 0.2, "popular": -0.3, "fresh": -0.9}
START = 1_767_225_600
SPEC = {
    "data": {"train": "log.parquet", "label": "click", "user_id": "user_id", "item_id": "item_id", "time": "time"},
    "features": {
        "user": {"user_id": "category", "clicked": {"history": "item_id", "length": 4}},
        "context": {"tab": "category"},
        "candidate": {"recall_score": "number", "source": "category", "reasons": "list"},
        "item": {"item_id": "category", "brand": "category"},
        "cross": {
            "tab_x_brand": {"combine": ["tab", "brand"]},
            "user_x_source": {"combine": ["user_id", "source"]},
            "brand_x_score": {"combine": ["brand", "recall_score"]},
            "source_rate": {"counter": ["source", "brand"]},
        },
    },
    "model": {"embedding_size": 8, "hidden": [32, 16]},
    "train": {"epochs": 4, "batch_size": 256},
}


def impressions(pages, seed=0, first_page=0):
    """The columns of a log, with each row's true `chance`, and its `blind_chance` for one who lacks the two values."""
    world, random, rows = np.random.default_rng(99), np.random.default_rng(seed), pages * PAGE
    user_bias, item_bias = world.normal(0, 0.4, USERS), world.normal(0, 0.5, ITEMS)
    page = first_page + np.arange(rows) // PAGE
    user, item = random.integers(USERS, size=pages).repeat(PAGE), random.integers(ITEMS, size=rows)
    source, score = random.integers(len(SOURCES), size=rows), random.normal(size=rows)
    known, effects = user_bias[user] + item_bias[item] - 1, 1.1 * score + np.array([*SOURCES.values()])[source]
    return {
        "page": page,
        "time": START + 60 * page,
        "user_id": user,
        "tab": random.integers(3, size=pages).repeat(PAGE),
        "item_id": item,
        "brand": item % 12,
        "recall_score": np.exp(score / 2),
        "source": np.array([*SOURCES])[source],
        "reasons": [["liked", "near", "new"][:count] for count in random.integers(4, size=rows)],
        "click": (random.random(rows) < expit(known + effects)).astype(int),
        "chance": expit(known + effects),
        "blind_chance": expit(known[:, None] + effects[None, :200]).mean(axis=1),
    }


def write_log(folder, pages=2500, **features):
    """Returns the spec's path. `features` adds to its sections."""
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(impressions(pages)), folder / "log.parquet")
    sections = {name: own | features.get(name, {}) for name, own in SPEC["features"].items()}
    (folder / "spec.yaml").write_text(yaml.safe_dump(SPEC | {"features": sections}, sort_keys=False))
    return folder / "spec.yaml"


def candidate_model(built):
    """A folder with that log, a `run` and its `bundle`."""

    def make(folder):
        run = train_quickly(write_log(folder))
        run.save(folder / "run")
        run.export(folder / "bundle")

    return built("candidates", make)


def requests_of(log, names=("recall_score", "source", "reasons")):
    """One for each page, with `items` as columns."""
    for start in range(0, len(log["page"]), PAGE):
        page = {name: column[start : start + PAGE] for name, column in log.items()}
        items = {name: page[name] if name == "reasons" else page[name].tolist() for name in ("item_id", *names)}
        yield {"user": {"user_id": int(page["user_id"][0])}, "context": {"tab": int(page["tab"][0])}, "items": items}
