"""A simulated click log with known true effects.

The true logit adds a user's and an item's bias, effects of `age`, `price`, `brand` and `tab`, a low-rank taste, and the
two planted crosses: a free effect for every (`region`, `brand`), and a bonus where `liked_genres` meets `genres`.
Columns named `noise_*` have no effect, and neither do the crosses built on them.

A log with `trends_and_repeats` adds what most real logs have. Each brand and each item goes in and out of fashion over
some days. Users are shown items again, and tend to click those that they clicked the last time and to skip the others.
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
_REGIONS, BRANDS, _GENRES, TABS, _TASTE = 24, 30, 40, 4, 4
_START_MS, DAY_MS = 1_767_225_600_000, 86_400_000
_REPEATED = 0.25  # of the views, in a log with repeats
_CLICKED_BEFORE, _SKIPPED_BEFORE = 1.0, -0.7  # added to the logit of a repeat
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
_TIMED_FEATURES = {
    "item": {
        "item_trend": {"counter": ["item_id"], "half_lives": ["12h", "3d"]},
        "brand_trend": {"counter": ["brand"], "half_lives": ["6h", "1d"]},
    },
    "cross": {"met_before": {"counter": ["user_id", "item_id"], "half_lives": ["3d"]}},
}


@dataclass(frozen=True)
class Simulation:
    rows: int = 100_000
    users: int = 2_000
    items: int = 5_000
    seed: int = 0
    shift_at: float | None = None  # the share of the rows after which the effects of brands, and by region, are new
    trends_and_repeats: bool = False

    def write(self, folder: Path) -> Path:
        """Write the log, the side tables and a spec for them. Returns the spec's path."""
        folder.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(self.seed)
        world = (_ChangingWorld if self.trends_and_repeats else World)(self, random)
        save_tables(folder, world.users, world.items)
        for part, start in enumerate(range(0, self.rows, _CHUNK)):
            events = world.events(np.arange(start, min(start + _CHUNK, self.rows)), random)
            save_log(folder / f"log-{part:03}.parquet", events)
        path = folder / "spec.yaml"
        path.write_text("# A simulated log.\n" + yaml.safe_dump(world.spec(), sort_keys=False), encoding="utf-8")
        return path


_USERS = (
    "* exclude (g0, g1, g2) replace ('region ' || region as region), ['g' || g0, 'g' || g1, 'g' || g2] liked_genres"
)
_ITEMS = "* exclude (g0, g1), ['g' || g0, 'g' || g1] genres"


def save_tables(folder: Path, users: dict[str, Array], items: dict[str, Array]) -> None:
    _save(folder / "users.parquet", users, _USERS)
    _save(folder / "items.parquet", items, _ITEMS)


def save_log(path: Path, rows: dict[str, Array]) -> None:
    """Their `time` is in milliseconds since 1970."""
    _save(path, rows, "* replace (make_timestamp(time * 1000) as time)")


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


class World:
    step_ms = 2000  # between views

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
            "brand": random.integers(BRANDS, size=items),
            "price": random.lognormal(3, 1, items).round(2),
            "noise_colour": random.integers(12, size=items),
            "noise_weight": random.uniform(0, 5, items).round(2),
            **_genres(random, items, 2),
        }
        self._user_bias = random.normal(0, 0.4, users) + (45 - self.users["age"]) / 50
        self._item_bias = random.normal(0, 0.4, items) - 0.4 * (np.log(self.items["price"] + 1) - 3)
        self._user_taste, self._item_taste = (random.normal(0, 0.4, (count, _TASTE)) for count in (users, items))
        self._tab = np.linspace(-0.4, 0.4, TABS)
        self._region_brand = random.normal(0, 0.9, (2, _REGIONS, BRANDS)) + random.normal(0, 0.4, (2, 1, BRANDS))
        exposure = 1 / (random.permutation(items) + items / 50)
        self.exposure = exposure / exposure.sum()

    def spec(self) -> dict[str, Any]:
        return SPEC

    def logits(self, user: Array, item: Array, tab: Array, era: Array | int = 0) -> Array:
        """Of a click. The arrays broadcast, and `era` is 1 after the shift."""
        liked = [self.users[u][user] == self.items[i][item] for u in ("g0", "g1", "g2") for i in ("g0", "g1")]
        logit: Array = (
            self._user_bias[user]
            + self._item_bias[item]
            + self._tab[tab]
            + (self._user_taste[user] * self._item_taste[item]).sum(axis=-1)
            + self._region_brand[era, self.users["region"][user], self.items["brand"][item]]
            + 1.2 * np.any(liked, 0)
            - 1.2
        )
        return logit

    def _shown(self, user: Array, random: np.random.Generator) -> Array:
        return random.choice(len(self._item_bias), len(user), p=self.exposure)

    def _chances(self, logit: Array, luck: Array, user: Array, item: Array, time: Array) -> Array:
        """Of a click, which happens where `luck` is below it."""
        chance: Array = expit(logit)
        return chance

    def events(self, rows: Array, random: np.random.Generator) -> dict[str, Array]:
        count = len(rows)
        user = random.integers(len(self._user_bias), size=count)
        item, time = self._shown(user, random), _START_MS + rows * self.step_ms
        tab, era = random.integers(TABS, size=count), (rows >= self._shift_row).astype(int)
        logit = self.logits(user, item, tab, era)
        luck = random.random(count)
        chance = self._chances(logit, luck, user, item, time)
        click = (luck < chance).astype(np.int64)
        return {
            "user_id": user,
            "item_id": item,
            "time": time,
            "tab": tab,
            "click": click,
            "play_time": random.exponential(2 + 30 * click).round(1),
            "true_score": chance,
        }


class _ChangingWorld(World):
    """With trends and repeats. A view depends on earlier ones, so they are made one at a time."""

    step_ms = 60_000

    def __init__(self, simulation: Simulation, random: np.random.Generator) -> None:
        super().__init__(simulation, random)
        # A trend is a wave, with a period in days and a phase.
        self._brand_waves, self._item_waves = (
            random.uniform([5, 0], [12, 1], (count, 2)) for count in (BRANDS, simulation.items)
        )
        self._seen: list[list[int]] = [[] for _ in range(simulation.users)]
        self._memory: dict[tuple[int, int], float] = {}  # by user and item: what the last view adds to the next

    def spec(self) -> dict[str, Any]:
        sections = SPEC["features"].items()
        return SPEC | {"features": {section: named | _TIMED_FEATURES.get(section, {}) for section, named in sections}}

    def _shown(self, user: Array, random: np.random.Generator) -> Array:
        item = super()._shown(user, random)
        for at, (who, again, which) in enumerate(zip(user, *random.random((2, len(user))), strict=True)):
            if (seen := self._seen[who]) and again < _REPEATED:
                item[at] = seen[int(which * len(seen))]
            seen.append(item[at])
        return item

    def _chances(self, logit: Array, luck: Array, user: Array, item: Array, time: Array) -> Array:
        for period, phase in (self._brand_waves[self.items["brand"][item]].T, self._item_waves[item].T):
            logit = logit + 0.7 * np.sin(2 * np.pi * (time / DAY_MS / period + phase))
        chance = np.empty(len(logit))
        for at, pair in enumerate(zip(user.tolist(), item.tolist(), strict=True)):
            chance[at] = expit(logit[at] + self._memory.get(pair, 0))
            self._memory[pair] = _CLICKED_BEFORE if luck[at] < chance[at] else _SKIPPED_BEFORE
        return chance
