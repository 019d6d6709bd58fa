"""A simulated click log with known true effects.

The true logit adds a user's and an item's bias, effects of `age`, `price`, `brand` and `tab`, a low-rank taste, and the
two planted crosses: a free effect for every (`region`, `brand`), and a bonus where `liked_genres` meets `genres`.
Columns named `noise_*` have no effect, and neither do the crosses built on them.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import yaml
from scipy.special import expit

from coldrank.features.values import Array

PLANTED_CROSSES = ("region_x_brand", "likes_genre")
_REGIONS, _BRANDS, _GENRES, _TABS, _TASTE = 24, 30, 40, 4, 4
_START_MS, _STEP_MS = 1_767_225_600_000, 2000
_CHUNK = 1_000_000

SPEC: dict[str, Any] = {
    "data": {
        "train": "log-*.parquet",
        "users": "users.parquet",
        "items": "items.parquet",
        "user_id": "user_id",
        "item_id": "item_id",
        "label": "click",
        "time": "time",
        "ignore": ["play_time", "true_score"],
    },
    "features": {
        "user": {
            "user_id": "category",
            "region": "category",
            "age": "number",
            "liked_genres": "list",
            "noise_segment": "category",
            "noise_score": "number",
        },
        "context": {"tab": "category"},
        "item": {
            "item_id": "category",
            "brand": "category",
            "price": "number",
            "genres": "list",
            "noise_colour": "category",
            "noise_weight": "number",
        },
        "cross": {
            "region_x_brand": {"combine": ["region", "brand"]},
            "likes_genre": {"match": ["liked_genres", "genres"]},
            "noise_segment_x_brand": {"combine": ["noise_segment", "brand"]},
            "region_x_noise_colour": {"combine": ["region", "noise_colour"]},
        },
    },
    "model": {"embedding_size": 16, "hidden": [128, 64]},
}


@dataclass(frozen=True)
class Simulation:
    rows: int = 100_000
    users: int = 2_000
    items: int = 5_000
    seed: int = 0
    shift_at: float | None = None  # the share of the rows after which the effects of brands, and by region, are new

    def write(self, folder: Path) -> Path:
        """Write the log, the side tables and a spec for them. Returns the spec's path."""
        folder.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(self.seed)
        world = _World(self, random)
        _save(folder / "users.parquet", world.users, _USERS)
        _save(folder / "items.parquet", world.items, _ITEMS)
        for part, start in enumerate(range(0, self.rows, _CHUNK)):
            events = world.events(np.arange(start, min(start + _CHUNK, self.rows)), random)
            _save(folder / f"log-{part:03}.parquet", events, "* replace (make_timestamp(time * 1000) as time)")
        path = folder / "spec.yaml"
        path.write_text("# A simulated log.\n" + yaml.safe_dump(SPEC, sort_keys=False), encoding="utf-8")
        return path


_USERS = (
    "* exclude (g0, g1, g2) replace ('region ' || region as region), ['g' || g0, 'g' || g1, 'g' || g2] liked_genres"
)
_ITEMS = "* exclude (g0, g1), ['g' || g0, 'g' || g1] genres"


def _save(path: Path, columns: dict[str, Array], select: str) -> None:
    with duckdb.connect() as database:
        database.register("simulated", columns)
        database.sql(f"select {select} from simulated").write_parquet(str(path))


def _genres(random: np.random.Generator, rows: int, count: int) -> dict[str, Array]:
    """Distinct genres per row, as the columns g0, g1..."""
    drawn = np.cumsum(random.integers(1, _GENRES // count, (rows, count)), axis=1) + random.integers(
        _GENRES, size=(rows, 1)
    )
    return {f"g{at}": np.ascontiguousarray(drawn[:, at] % _GENRES) for at in range(count)}


class _World:
    def __init__(self, simulation: Simulation, random: np.random.Generator) -> None:
        users, items = simulation.users, simulation.items
        self._shift_row = simulation.rows * (1 if simulation.shift_at is None else simulation.shift_at)
        self.users: dict[str, Array] = {
            "user_id": np.arange(users),
            "region": random.integers(_REGIONS, size=users),
            "age": random.integers(16, 76, users),
            "noise_segment": random.integers(12, size=users),
            "noise_score": random.normal(size=users).round(3),
            **_genres(random, users, 3),
        }
        self.items: dict[str, Array] = {
            "item_id": np.arange(items),
            "brand": random.integers(_BRANDS, size=items),
            "price": random.lognormal(3, 1, items).round(2),
            "noise_colour": random.integers(12, size=items),
            "noise_weight": random.uniform(0, 5, items).round(2),
            **_genres(random, items, 2),
        }
        self._user_bias = random.normal(0, 0.4, users) + (45 - self.users["age"]) / 50
        self._item_bias = random.normal(0, 0.4, items) - 0.4 * (np.log(self.items["price"] + 1) - 3)
        self._user_taste, self._item_taste = (random.normal(0, 0.4, (count, _TASTE)) for count in (users, items))
        self._tab = np.linspace(-0.4, 0.4, _TABS)
        self._region_brand = random.normal(0, 0.9, (2, _REGIONS, _BRANDS)) + random.normal(0, 0.4, (2, 1, _BRANDS))
        exposure = 1 / (random.permutation(items) + items / 50)
        self._exposure = exposure / exposure.sum()

    def events(self, rows: Array, random: np.random.Generator) -> dict[str, Array]:
        count = len(rows)
        user = random.integers(len(self._user_bias), size=count)
        item = random.choice(len(self._item_bias), count, p=self._exposure)
        tab, era = random.integers(_TABS, size=count), (rows >= self._shift_row).astype(int)
        liked = np.any(
            [self.users[u][user] == self.items[i][item] for u in ("g0", "g1", "g2") for i in ("g0", "g1")], 0
        )
        chance = expit(
            self._user_bias[user]
            + self._item_bias[item]
            + self._tab[tab]
            + (self._user_taste[user] * self._item_taste[item]).sum(axis=1)
            + self._region_brand[era, self.users["region"][user], self.items["brand"][item]]
            + 1.2 * liked
            - 1.2
        )
        click = (random.random(count) < chance).astype(np.int64)
        return {
            "user_id": user,
            "item_id": item,
            "time": _START_MS + rows * _STEP_MS,
            "tab": tab,
            "click": click,
            "play_time": random.exponential(2 + 30 * click).round(1),
            "true_score": chance,
        }
