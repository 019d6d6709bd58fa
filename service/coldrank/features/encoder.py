"""The one encoder: columns of raw values in, a model's named input tensors out."""

import numpy as np

from coldrank.features.bags import BagEncoder
from coldrank.features.crosses import ENTITIES, CrossEncoder, Entity, check_size
from coldrank.features.state import Inputs, Statistics, Vocabularies
from coldrank.features.values import Array, Columns, missing_column
from coldrank.heads import heads_of
from coldrank.spec import Counter, Feature, Related, Side, Spec, operands

Tensors = dict[str, Array]


class Encoder:
    """It reads raw columns and histories by name. A plain counter's clicks and views, and the values of a timed
    feature or a similarity, are under the feature's name. `FeatureStore.completed` gives all of them."""

    def __init__(self, spec: Spec, statistics: Statistics, vocabularies: Vocabularies) -> None:
        self.spec, self.statistics, self.vocabularies = spec, statistics, vocabularies
        self.heads = heads_of(spec.data, statistics.labels)
        known, inputs = spec.all_features(), Inputs(spec, statistics)
        self.features = {name: known[name] for name in statistics.features}
        by_side: dict[Side, dict[str, Feature]] = {"user": {}, "item": {}, "pair": {}}
        for name, feature in self.features.items():
            check_size(name, feature, inputs)
            # An item's timed features enter the pair stage, so that its cached terms stay valid.
            by_side["pair" if name in inputs.timed and spec.side(name) == "item" else spec.side(name)][name] = feature
        self.bags = {entity: BagEncoder(by_side[entity], inputs, getattr(vocabularies, entity)) for entity in ENTITIES}
        self.crosses = CrossEncoder(by_side["pair"], spec, inputs)
        # Per side: the plain counters that it reads, each with its operands, and its timed features.
        self.counters = {
            side: {name: f.counter for name, f in features.items() if isinstance(f, Counter) and not f.half_lives}
            for side, features in by_side.items()
        }
        self.timed = {side: {name: t for name, t in inputs.timed.items() if name in by_side[side]} for side in by_side}
        self.vectors = inputs.vectors
        # The columns that each feature is derived from, with the ids by which the vectors among them are looked up.
        self.operands = {name: operands(f) + self.vectors.ids_of(operands(f)) for name, f in self.features.items()}
        # The features that events keep a row per key for, each with the columns of its key.
        self.tallied = {
            name: feature.counter if isinstance(feature, Counter) else (spec.data.user_id or "",)
            for name, feature in self.features.items()
            if isinstance(feature, Counter | Related)
        }
        read = {source for name, sources in self.operands.items() for source in sources or (name,)}
        read |= {source for sources in self.tallied.values() for source in sources}
        read |= set(self.vectors.ids_of(self.features))
        # For the user, the item and the candidate: the raw columns and histories that some feature reads.
        self.inputs = {
            "user": {name: column for name, column in spec.inputs("user", "context").items() if name in read},
            "item": {name: column for name, column in spec.inputs("item").items() if name in read},
            "candidate": {name: column for name, column in spec.inputs("candidate").items() if name in read},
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
        inputs = self.inputs["user"] | self.inputs["item"] | self.inputs["candidate"]
        counts: Columns = {name: np.zeros((count, 2), np.int64) for side in self.counters.values() for name in side}
        for side in self.timed.values():
            counts |= {name: np.zeros((count, each.width), np.float32) for name, each in side.items()}
        return (
            {name: missing_column(column, count) for name, column in inputs.items()}
            | counts
            | self.vectors.blank(count)
        )
