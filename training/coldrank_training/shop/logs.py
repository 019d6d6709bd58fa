"""The shop's users and items, what they like, and the logs that they leave."""

import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import expit

from coldrank.errors import DataError
from coldrank.features.values import Array, take
from coldrank_training.data.simulate import BRANDS, DAY_MS, TABS, Simulation, World, save_log, save_tables

Rows = dict[str, Array]  # with a `day` in place of the time: 0 is the end of the later log, and the past is negative
PAGE = 8  # items that are shown together
_USERS, _ITEMS = 400, 500
_DAYS, _LATER_DAYS = 14, 2
_FILES = ("log.parquet", "later.parquet", "users.parquet", "items.parquet")
_STYLES = ("plain", "striped", "vintage", "folding", "handmade", "compact", "classic", "outdoor")
_MATERIALS = ("oak", "steel", "wool", "glass", "linen", "cork", "copper", "clay")
_THINGS = ("lamp", "stool", "basket", "tray", "clock", "shelf", "vase", "bench")


class Shop:
    """It is the same every time, so that today's visitors are the users of a log that was written earlier."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._world = World(Simulation(users=_USERS, items=_ITEMS), random)
        self.users, self.items = (
            {name: column for name, column in table.items() if not name.startswith("noise_")}
            for table in (self._world.users, self._world.items)
        )
        self._phases = random.random(_ITEMS)  # of each item's trend
        self._new_fashion = random.normal(0, 1.5, BRANDS)[self.items["brand"]]
        self._seconds = random.lognormal(3, 0.7, _ITEMS)  # that a click on each item is watched for, on average
        titles = random.permutation(len(_STYLES) * len(_MATERIALS) * len(_THINGS))[:_ITEMS]
        self.titles = np.array([" ".join(words) for words in product(_STYLES, _MATERIALS, _THINGS)], object)[titles]
        self._style = random.normal(0, 0.5, len(_STYLES))[titles // (len(_MATERIALS) * len(_THINGS))]

    def pages(self, count: int, size: int, random: np.random.Generator) -> Rows:
        """Each is `size` rows: a user, a tab and distinct items, of which popular ones come up more often."""
        items = [random.choice(_ITEMS, size, replace=False, p=self._world.exposure) for _ in range(count)]
        return {
            "request_id": np.arange(count).repeat(size),
            "day": np.linspace(-_DAYS - _LATER_DAYS, 0, count, endpoint=False).repeat(size),
            "user_id": random.integers(_USERS, size=count).repeat(size),
            "tab": random.integers(TABS, size=count).repeat(size),
            "item_id": np.concatenate(items),
        }

    def _logits(self, user: Array, item: Array, tab: Array, day: Array | float) -> Array:
        trend = 0.5 * np.sin(2 * np.pi * (day / 8 + self._phases[item]))
        logits: Array = self._world.logits(user, item, tab) + self._style[item] + trend - 0.7
        return logits

    def chances_today(self, user: Array, items: Array, tab: Array) -> Array:
        """Of a click. Since the logs ended, some brands have come into fashion and others have gone out."""
        chances: Array = expit(self._logits(user, items, tab, 0) + self._new_fashion[items])
        return chances

    def clicks(self, random: np.random.Generator) -> Rows:
        rows = self.pages(3000, PAGE, random)
        chances = expit(self._logits(rows["user_id"], rows["item_id"], rows["tab"], rows["day"]))
        return rows | {"click": (random.random(len(chances)) < chances).astype(int)}

    def feed(self, random: np.random.Generator) -> Rows:
        """Retrieval knows a little of what users like. Pages are in the order of its score, and read from the top."""
        rows = self.pages(2000, PAGE, random)
        logits = self._logits(rows["user_id"], rows["item_id"], rows["tab"], rows["day"])
        count, slot = len(logits), np.arange(len(logits)) % PAGE
        source = random.integers(3, size=count)
        recall = logits + random.normal(1.5, 2, count)
        rows |= {"source": np.array(["popular", "similar", "friends"], object)[source], "recall_score": recall.round(3)}
        order = np.lexsort((-recall, rows["request_id"]))
        rows, chances = take(rows, order), expit(logits + 0.5 * source)[order] / (1 + 0.15 * slot)
        click, item = random.random(count) < chances, rows["item_id"]
        buy = click & (random.random(count) < 8 / (8 + self.items["price"][item]))
        watch = click * self._seconds[item] * random.gamma(2, 0.5, count)
        return rows | {"slot": slot, "click": click.astype(int), "buy": buy.astype(int), "watch": watch.round(1)}

    def purchases(self, random: np.random.Generator) -> Rows:
        """An order has one to three items, and users come back for what they have bought."""
        orders, catalog = self.pages(2000, 1, random), np.arange(_ITEMS)
        bought, baskets = np.zeros((_USERS, _ITEMS), bool), []
        for user, tab, day in zip(orders["user_id"], orders["tab"], orders["day"], strict=True):
            weights = self._world.exposure * np.exp(self._logits(user, catalog, tab, day) + 2.5 * bought[user])
            baskets.append(random.choice(_ITEMS, random.integers(1, 4), replace=False, p=weights / weights.sum()))
            bought[user, baskets[-1]] = True
        sizes = [len(basket) for basket in baskets]
        rows = {name: orders[name].repeat(sizes) for name in ("day", "user_id")} | {"item_id": np.concatenate(baskets)}
        return rows | {"quantity": random.geometric(0.6, sum(sizes))}


def write_logs(folder: Path, simulate: Callable[[Shop, np.random.Generator], Rows]) -> list[Path]:
    """Two weeks, the two days after them, and the side tables. The logs end at the last midnight, in UTC."""
    paths = [folder / name for name in _FILES]
    if existing := [path for path in paths if path.exists()]:
        raise DataError(f"{existing[0]} exists already. Run this in an empty folder, or name one with -o")
    shop = Shop()
    rows = simulate(shop, np.random.default_rng(1))
    days, midnight = rows.pop("day"), int(time.time() * 1000) // DAY_MS * DAY_MS
    rows = {"time": midnight + (days * DAY_MS / 1000).astype(np.int64) * 1000} | rows
    folder.mkdir(parents=True, exist_ok=True)
    save_log(paths[0], take(rows, days < -_LATER_DAYS))
    save_log(paths[1], take(rows, days >= -_LATER_DAYS))
    save_tables(folder, shop.users, shop.items | ({"title": shop.titles} if simulate is Shop.feed else {}))
    return paths
