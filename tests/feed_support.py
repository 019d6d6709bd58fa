"""A simulated feed whose true model is known: several outcomes, slots that are seen less, and a ranker's scores."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from scipy.special import expit

from support import train_quickly

USERS, ITEMS, PAGE, KINDS = 100, 200, 8, 4
START = 1_767_225_600
LABELS = ["click", "buy", "watch", "like"]
OBJECTIVES = {"buy": {"after": "click"}, "watch": {"kind": "number", "after": "click"}}
SPEC = {
    "data": {"train": "log.parquet", "label": "click", "user_id": "user_id", "item_id": "item_id", "time": "time"},
    "features": {
        "user": {"user_id": "category", "taste": "category"},
        "item": {"item_id": "category", "kind": "category"},
    },
    "model": {"embedding_size": 8, "hidden": [32, 16]},
    "train": {"epochs": 6, "batch_size": 256},
}


def truth(users, items):
    """What each label comes to on average, for an impression that is seen."""
    world = np.random.default_rng(99)
    appeal, worth, length, charm = world.normal(size=(4, ITEMS))
    suits = world.normal(size=(KINDS, KINDS))[users % KINDS, items % KINDS]
    click = expit(0.8 * appeal[items] + 0.7 * suits - 0.7)
    return {
        "click": click,
        "buy": click * expit(1.2 * worth[items] - 1),
        "watch": click * 40 * np.exp(0.6 * length[items]),
        "like": expit(charm[items] - 0.5 * suits - 2),
    }


def _pages(pages, size, random):
    page = np.arange(pages).repeat(size)
    users = random.integers(USERS, size=pages).repeat(size)
    items = random.random((pages, ITEMS)).argsort()[:, :size].ravel()
    return {"page": page, "time": START + 60 * page, "user_id": users, "item_id": items}


def _described(log):
    return log | {"taste": log["user_id"] % KINDS, "kind": log["item_id"] % KINDS}


def _ranked(log, scores, size):
    order = np.lexsort((-scores, log["page"]))
    return {name: column[order] for name, column in log.items()} | {"slot": np.arange(len(order)) % size}


def with_outcomes(pages, seed=0):
    random = np.random.default_rng(seed)
    log = _pages(pages, PAGE, random)
    true, draws = truth(log["user_id"], log["item_id"]), random.random((3, pages * PAGE))
    click = draws[0] < true["click"]
    watch = true["watch"] / true["click"] * random.gamma(2, 0.5, len(click))
    return _described(log) | {
        "click": click,
        "buy": click & (draws[1] < true["buy"] / true["click"]),
        "watch": np.ma.array(watch, mask=~click),
        "like": draws[2] < true["like"],
    }


def with_slots(pages, seed=0):
    """An earlier ranker favoured some items for no good reason, and users look less far down the page."""
    random = np.random.default_rng(seed)
    log = _pages(pages, PAGE, random)
    favour = np.random.default_rng(5).normal(size=ITEMS)[log["item_id"]]
    log = _ranked(log, favour + random.normal(0, 0.6, len(favour)), PAGE)
    chances = truth(log["user_id"], log["item_id"])["click"] / (1 + 0.8 * log["slot"])
    return _described(log) | {"click": random.random(len(chances)) < chances}


def with_ranker(pages, seed=0, retrieved=50, shown=4):
    """The ranker knows the true model, scores on a scale of its own, and shows its best few."""
    random = np.random.default_rng(seed)
    log = _pages(pages, retrieved, random)
    log["chance"] = truth(log["user_id"], log["item_id"])["click"]
    log = _ranked(log, log["chance"], retrieved)
    click = np.ma.array(random.random(len(log["page"])) < log["chance"], mask=log["slot"] >= shown)
    return _described(log) | {"click": click, "ranker": 100 + 20 * np.log(log["chance"] / (1 - log["chance"]))}


def write_feed(folder, log, data=None, train=None):
    """Returns the spec's path. `data` and `train` add to its sections."""
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(log), folder / "log.parquet")
    spec = SPEC | {"data": SPEC["data"] | (data or {}), "train": SPEC["train"] | (train or {})}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return folder / "spec.yaml"


def objectives_model(built):
    """A folder with a log of `LABELS`, a `run` and its `bundle`."""

    def make(folder):
        run = train_quickly(write_feed(folder, with_outcomes(5000), {"label": LABELS, "objectives": OBJECTIVES}))
        run.save(folder / "run")
        run.export(folder / "bundle")

    return built("objectives", make)


def served(client, users=range(0, USERS, 5), **more):
    """The server's replies for these users against every item, with the true values of those pairs."""
    bodies = ({"user": {"user_id": user}, "items": list(range(ITEMS)), **more} for user in users)
    replies = [client.post("/score", json=body).raise_for_status().json() for body in bodies]
    return replies, truth(np.array(users)[:, None], np.arange(ITEMS) + np.zeros((len(users), 1), int))
