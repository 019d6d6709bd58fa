"""The one encoder: columns of raw values in, a model's named input tensors out."""

import numpy as np

from coldrank.features.bags import BagEncoder
from coldrank.features.crosses import ENTITIES, CrossEncoder, Entity, check_size
from coldrank.features.state import Inputs, Statistics, Vocabularies
from coldrank.features.values import Array, Columns, missing_column
from coldrank.spec import Counter, Feature, Side, Spec, operands

Tensors = dict[str, Array]


class Encoder:
    """It reads raw columns and histories by name, and each counter's clicks and views under the counter's name."""

    def __init__(self, spec: Spec, statistics: Statistics, vocabularies: Vocabularies) -> None:
        self.spec, self.statistics, self.vocabularies = spec, statistics, vocabularies
        known, inputs = spec.all_features(), Inputs(spec, statistics)
        self.features = {name: known[name] for name in statistics.features}
        by_side: dict[Side, dict[str, Feature]] = {"user": {}, "item": {}, "pair": {}}
        for name, feature in self.features.items():
            check_size(name, feature, inputs)
            by_side[spec.side(name)][name] = feature
        self.bags = {entity: BagEncoder(by_side[entity], inputs, getattr(vocabularies, entity)) for entity in ENTITIES}
        self.crosses = CrossEncoder(by_side["pair"], spec, inputs)
        # Per side: the counters that it reads, each with its operands.
        self.counters = {
            side: {name: feature.counter for name, feature in features.items() if isinstance(feature, Counter)}
            for side, features in by_side.items()
        }
        read = {source for name, feature in self.features.items() for source in operands(feature) or (name,)}
        # Per entity: the raw columns and histories that some feature reads.
        self.inputs = {
            "user": {name: column for name, column in spec.inputs("user", "context").items() if name in read},
            "item": {name: column for name, column in spec.inputs("item").items() if name in read},
        }

    def encode_entity(self, entity: Entity, columns: Columns, count: int) -> Tensors:
        ids, weights = self.bags[entity].encode(columns, count)
        return {f"{entity}_ids": ids, f"{entity}_weights": weights, **self.crosses.encode(entity, columns)}

    def encode_sides(self, columns: Columns, count: int) -> dict[Side, Tensors]:
        """All tensors by their side, for rows that each have their own user and item."""
        user, item = (self.encode_entity(entity, columns, count) for entity in ENTITIES)
        return {"user": user, "item": item, "pair": self.crosses.values(columns)}

    def encode(self, columns: Columns, count: int) -> Tensors:
        return {name: array for side in self.encode_sides(columns, count).values() for name, array in side.items()}

    def blank(self, count: int = 1) -> Columns:
        """Rows in which everything is missing."""
        inputs = self.inputs["user"] | self.inputs["item"]
        counts = {name: np.zeros((count, 2), np.int64) for side in self.counters.values() for name in side}
        return {name: missing_column(column, count) for name, column in inputs.items()} | counts
