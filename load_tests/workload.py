"""The reference workload's values: 12 user features, 10 item features and 8 `combine` crosses, all simulated.

Values are drawn evenly, which is harder on CPU caches than real traffic is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from coldrank.bundle.attributes import Attributes
from coldrank.bundle.sample import Row, Sample
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.table import Table
from coldrank.features.values import Array, Columns, to_keys
from coldrank.spec import Column, Spec

USERS = 50_000
# Distinct values per category. Those in `_TEXT` are sent as text, and the others as integers.
CATEGORIES = {
    "user": {
        "gender": 3,
        "age_band": 10,
        "region": 30,
        "city": 300,
        "device": 5,
        "occupation": 20,
        "language": 12,
        "favourite": 200,
        "segment": 24,
    },
    "item": {
        "category": 200,
        "subcategory": 2000,
        "brand": 1000,
        "seller": 20_000,
        "origin": 30,
        "format": 8,
        "colour": 16,
    },
}
NUMBERS = {"user": ("tenure", "spend"), "item": ("price", "sales")}
CROSSES = (
    ("gender", "category"),
    ("age_band", "category"),
    ("favourite", "category"),
    ("region", "brand"),
    ("occupation", "brand"),
    ("city", "origin"),
    ("language", "subcategory"),
    ("device", "format"),
)
_TEXT = {"gender", "device", "language", "brand", "format", "colour"}
_SIZES = CATEGORIES["user"] | CATEGORIES["item"]


def values_of(name: str) -> list[Any]:
    """Every value of a category, as a client spells it."""
    return [f"{name}-{at}" if name in _TEXT else at + 1 for at in range(_SIZES[name])]


def pairs_of(user: str, item: str) -> Columns:
    """Every pair of values of a cross, the item's changing fastest."""
    users, items = (to_keys(values_of(name)) for name in (user, item))
    return {user: users.repeat(len(items))[:, None], item: np.tile(items, len(users))[:, None]}


def reference_spec(hidden: tuple[int, ...]) -> Spec:
    features: dict[str, Any] = {
        entity: dict.fromkeys([f"{entity}_id", *CATEGORIES[entity]], "category")
        | dict.fromkeys(NUMBERS[entity], "number")
        for entity in ("user", "item")
    }
    features["cross"] = {f"{user}_x_{item}": {"combine": [user, item]} for user, item in CROSSES}
    data = {"train": "simulated", "label": "click", "user_id": "user_id", "item_id": "item_id"}
    return Spec.model_validate({"data": data, "features": features, "model": {"embedding_size": 16, "hidden": hidden}})


@dataclass(frozen=True)
class Population:
    """Users or items."""

    ids: Array
    columns: Columns  # with the id
    rows: list[Row]  # the first few, raw

    @classmethod
    def draw(cls, entity: str, count: int, shown: int) -> "Population":
        random = np.random.default_rng(len(CATEGORIES[entity]))
        ids = random.choice(900_000_000, count, replace=False) + 100_000_000
        columns: Columns = {f"{entity}_id": ids}
        raw = {f"{entity}_id": ids[:shown].tolist()}
        for name, size in CATEGORIES[entity].items():
            values, drawn = values_of(name), random.permutation(count) % size
            columns[name], raw[name] = to_keys(values)[drawn], [values[at] for at in drawn[:shown]]
        for name in NUMBERS[entity]:
            columns[name] = random.lognormal(3, 1, count).round(2)
            raw[name] = columns[name][:shown].tolist()
        rows = [dict(zip(raw, row, strict=True)) for row in zip(*raw.values(), strict=True)]
        return cls(ids, {name: column[:, None] for name, column in columns.items()}, rows)

    def table(self) -> Table:
        return Table(KeyIndex(self.ids), dict(list(self.columns.items())[1:]))


@dataclass(frozen=True)
class Workload:
    users: Population
    items: Population
    snapshot: FeatureSnapshot
    sample: Sample

    @classmethod
    def draw(cls, hidden: tuple[int, ...], catalog: int, crosses: bool = True) -> "Workload":
        """Every value, and every pair of values, is in the vocabulary."""
        spec = reference_spec(hidden)
        users, items = Population.draw("user", USERS, 1000), Population.draw("item", catalog, 2000)
        columns = users.columns | items.columns
        numbers = [*NUMBERS["user"], *NUMBERS["item"]]
        statistics = Statistics(
            features=tuple(name for name in spec.all_features() if crosses or name in columns),
            widths=dict.fromkeys(columns, 1),
            edges={name: tuple(np.quantile(columns[name], np.linspace(0, 1, 17)).tolist()) for name in numbers},
            prior=0.5,
        )
        empty = Encoder(spec, statistics, Vocabularies())
        words = (KeyIndex(np.unique(empty.bags[entity].words(columns))) for entity in ("user", "item"))
        grids = [pairs_of(*cross) for cross in CROSSES]
        pairs = [empty.crosses.pairs(empty.blank(len(next(iter(grid.values())))) | grid) for grid in grids]
        encoder = Encoder(spec, statistics, Vocabularies(next(words), next(words), np.unique(np.concatenate(pairs))))
        sample = Sample(users=users.rows, contexts=[], items=items.rows, item_ids=items.ids.tolist())
        in_stock = (np.arange(catalog) % 10 > 0).astype(np.int64)[:, None]  # no feature, but `where` reads it
        attributes = Attributes.of_ids(sample.item_ids).with_columns(
            {"in_stock": Column(kind="category")}, {"in_stock": in_stock}
        )
        snapshot = FeatureSnapshot(encoder, users.table(), items.table(), {}, attributes=attributes)
        return cls(users, items, snapshot, sample)
