"""Simulated logs in which the items' vectors and titles have known effects, and new items to try a model on."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from coldrank_training.data.init import InitOptions, draft_of
from support import train_quickly

USERS, ITEMS, NEW_ITEMS, TOPICS, LENGTH = 150, 1500, 200, 6, 96
START = 1_767_225_600
THINGS = ["crème brûlée", "teapot", "无线耳机", "ノートパソコン", "Straßenkarte", "กระเป๋า", "рюкзак", "lamp shade"]
ADJECTIVES = ["rosé", "blue", "vintage", "große", "红色", "tiny", "deluxe", "café", "plain", "wooden", "soft", "neon"]
ROLES = {"user_id": "user_id", "item_id": "item_id", "time": "time"}


@dataclass
class World:
    """The items from `ITEMS` on are new: no file has them. `effects` has "vectors", "text" or both."""

    effects: tuple[str, ...]

    def __post_init__(self):
        random, count = np.random.default_rng(0), ITEMS + NEW_ITEMS
        tastes, topics = (_unit(random.normal(size=(rows, TOPICS))) for rows in (USERS, count))
        # Like a real model's, the vectors all point one way, and have noise along every axis.
        axes, shared = np.linalg.qr(random.normal(size=(LENGTH, TOPICS))).Q.T, 2 * _unit(random.normal(size=LENGTH))
        self.tastes, self.pictures = (
            (each @ axes + shared + random.normal(0, 0.03, (len(each), LENGTH))).astype(np.float32)
            for each in (tastes, topics)
        )
        self.groups = random.integers(4, size=USERS)
        things, adjectives = random.integers(len(THINGS), size=count), random.integers(len(ADJECTIVES), size=count)
        self.titles = [
            f"{ADJECTIVES[adjective].title()} {THINGS[thing]} no. {at}"
            for at, (adjective, thing) in enumerate(zip(adjectives, things, strict=True))
        ]
        self.logits = random.normal(-1, 0.3, (USERS, 1)) + random.normal(0, 0.2, count)
        if "vectors" in self.effects:
            self.logits += 3 * tastes @ topics.T + topics[:, 0]
        if "text" in self.effects:
            liking = random.normal(size=(4, len(THINGS)))
            self.logits += liking[self.groups][:, things] + random.normal(0, 0.7, len(ADJECTIVES))[adjectives]

    def log(self, rows, seed=1):
        random = np.random.default_rng(seed)
        users, items = random.integers([USERS, ITEMS], size=(rows, 2)).T
        clicks = random.random(rows) < expit(self.logits[users, items])
        return {"user_id": users, "item_id": items, "time": START + 10 * np.arange(rows), "click": clicks.astype(int)}

    def items(self, ids):
        columns = {"item_id": list(ids)}
        columns |= {"picture": self.pictures[ids].tolist()} if "vectors" in self.effects else {}
        return columns | ({"title": [self.titles[at] for at in ids]} if "text" in self.effects else {})

    def write(self, folder, rows=20_000, tastes=True):
        """Returns the options of `init`."""
        folder.mkdir(parents=True, exist_ok=True)
        users = {"user_id": np.arange(USERS), "group": [f"group {each}" for each in self.groups]}
        users |= {"taste": self.tastes.tolist()} if tastes and "vectors" in self.effects else {}
        files = {"train": self.log(rows), "users": users, "items": self.items(range(ITEMS))}
        for name, columns in files.items():
            pq.write_table(pa.table(columns), folder / f"{name}.parquet")
        return {name: str(folder / f"{name}.parquet") for name in files} | ROLES | {"label": "click"}

    def share_of_gap(self, score, users=range(30)):
        """How far `score(user)` gets from chance to the true model, by each user's AUC on the new items."""
        chances = expit(self.logits[users, ITEMS:])
        clicks = np.random.default_rng(2).random(chances.shape) < chances
        ours = np.mean([roc_auc_score(own, score(user)) for user, own in zip(users, clicks, strict=True)])
        return (ours - 0.5) / (np.mean(list(map(roc_auc_score, clicks, chances))) - 0.5)


def _unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def drafted(options):
    """`init`'s spec, with a small network."""
    spec = draft_of(InitOptions.of(**options)).spec
    return spec.with_settings("model", hidden=(32, 16)).with_settings("train", epochs=5, batch_size=256)


def content_model(built, *effects, tastes=True):
    """A folder with such a log, a `run` and its `bundle`."""

    def make(folder):
        run = train_quickly(folder / "spec.yaml", spec=drafted(World(effects).write(folder, tastes=tastes)))
        run.save(folder / "run")
        run.export(folder / "bundle")

    return built("-".join(["content", *effects, str(tastes)]), make)
