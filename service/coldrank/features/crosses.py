"""The host's share of the features of the pair stage: those that read both sides, and the item's timed ones.
`candidates` has those that read a candidate's own values.

Each side is reduced to short *codes* ahead of time. The graph then adds two codes for a `combine`, or compares them
for a `match`, so a cross's index depends on raw values alone and never on a vocabulary's size.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from coldrank.errors import SpecError
from coldrank.features.candidates import NUMBER_WIDTH, CandidateEncoder
from coldrank.features.counts import COUNTER_WIDTH, counter_values
from coldrank.features.hashing import codes, salt
from coldrank.features.state import Inputs
from coldrank.features.values import MISSING, Array, Columns
from coldrank.spec import Combine, Counter, Feature, Match, Similarity, Spec, operands

Entity = Literal["user", "item"]
ENTITIES: tuple[Entity, Entity] = ("user", "item")
MAX_TUPLES = 4096
_ABSENT = {"user": -1, "item": -2}  # the code of a missing value in a match; the two never compare equal


@dataclass(frozen=True)
class Cross:
    name: str
    operands: dict[Entity, tuple[str, ...]]
    widths: dict[Entity, int]

    @property
    def tuples(self) -> int:
        return math.prod(self.widths.values())


def check_size(name: str, feature: Feature, inputs: Inputs) -> None:
    count = inputs.width(operands(feature))
    if count > MAX_TUPLES and not isinstance(feature, Similarity):
        raise SpecError(
            f"features.cross.{name}: its lists make {count:,} tuples a row, past the limit of {MAX_TUPLES:,}; "
            "give them a smaller max_length"
        )


class CrossEncoder:
    def __init__(self, features: dict[str, Feature], spec: Spec, inputs: Inputs) -> None:
        self._inputs = inputs
        self.candidates = candidates = CandidateEncoder(features, spec, inputs)

        def crosses(kind: type[Combine | Match]) -> list[Cross]:
            found = []
            for name, feature in features.items():
                if isinstance(feature, kind) and name not in candidates.coded:
                    split = {
                        entity: tuple(o for o in operands(feature) if spec.side(o) == entity) for entity in ENTITIES
                    }
                    widths = {entity: inputs.width(split[entity]) for entity in ENTITIES}
                    found.append(Cross(name, split, widths))
            return found

        self.combines = sorted(crosses(Combine), key=lambda cross: cross.tuples > 1)  # single tuples first
        self.matches = crosses(Match)
        self._timed = [name for name in features if name in inputs.timed]
        self.counters = [
            name for name, each in features.items() if isinstance(each, Counter) and name not in self._timed
        ]
        # The features of `pair_values`, in its order, with their numbers of columns.
        self.dense = dict.fromkeys(self.counters, COUNTER_WIDTH)
        self.dense |= {name: each.width for name, each in inputs.vectors.similarities.items()}
        self.untimed_width = sum(self.dense.values())  # of the values that a new user or item may lack
        self.dense |= {name: inputs.timed[name].width for name in self._timed}
        self.dense |= dict.fromkeys(candidates.numbers, NUMBER_WIDTH)
        combined, matched = ([cross.name for cross in each] for each in (self.combines, self.matches))
        self.names = [*combined, *candidates.coded, *matched, *self.dense]
        widths = [cross.tuples for cross in self.combines]
        self._salts = {
            entity: np.repeat(np.array([salt(f"{entity}:{cross.name}") for cross in self.combines], np.uint64), widths)
            for entity in ENTITIES
        }

    def _combine_keys(self, entity: Entity, columns: Columns) -> Array:
        """A side's keys, repeated so that token t of both sides makes tuple t."""
        parts = []
        for cross in self.combines:
            keys = self._inputs.tuples(cross.operands[entity], columns)
            if entity == "user" and cross.widths["item"] > 1:
                keys = keys.repeat(cross.widths["item"], axis=1)
            elif entity == "item" and cross.widths["user"] > 1:
                keys = np.tile(keys, cross.widths["user"])
            parts.append(keys)
        return np.concatenate(parts, axis=1)

    def encode(self, entity: Entity, columns: Columns) -> dict[str, Array]:
        """int32 `<entity>_codes` for the combines and `<entity>_keys` for the matches, where there are any."""
        tensors = {}
        if self.combines:
            tensors[f"{entity}_codes"] = codes(self._combine_keys(entity, columns), self._salts[entity])
        if self.matches:
            keys = np.concatenate([self._inputs.tuples(cross.operands[entity], columns) for cross in self.matches], 1)
            tensors[f"{entity}_keys"] = np.where(keys == MISSING, _ABSENT[entity], codes(keys, np.uint64(0)))
        return tensors

    def pairs(self, columns: Columns) -> Array:
        """The whole code of every complete tuple, to be counted. For two sides, that is the sum of theirs."""
        words = [self.candidates.words(name, columns) for name in self.candidates.coded]
        words += [self.words(cross, columns) for cross in self.combines]
        return np.concatenate([np.empty(0, np.int32), *(each[each != MISSING].astype(np.int32) for each in words)])

    def words(self, cross: Cross, columns: Columns) -> Array:
        """int64 [n, tuples]: the whole codes of one combine, and MISSING for a tuple that lacks a value."""
        user, item = (self._inputs.tuples(cross.operands[entity], columns) for entity in ENTITIES)
        sums = codes(user, salt(f"user:{cross.name}"))[:, :, None] + codes(item, salt(f"item:{cross.name}"))[:, None, :]
        complete = (user != MISSING)[:, :, None] & (item != MISSING)[:, None, :]
        return np.where(complete, sums.astype(np.int64), MISSING).reshape(len(sums), cross.tuples)

    def values(self, columns: Columns) -> dict[str, Array]:
        """The tensors with a row per candidate, where there are any: float32 `pair_values` and int32 `pair_codes`."""
        tensors = {"pair_codes": self.candidates.codes(columns)} if self.candidates.coded else {}
        if not self.dense:
            return tensors
        values, start = np.empty((len(columns[next(iter(self.dense))]), sum(self.dense.values())), np.float32), 0
        for name, width in self.dense.items():
            if name in self._timed:
                self._inputs.write_timed(name, columns, values, start)
            elif likeness := self._inputs.vectors.similarities.get(name):
                likeness.write(columns[name], values[:, start : start + width])
            elif name in self.candidates.numbers:
                self.candidates.write_number(name, columns, values, start)
            else:
                values[:, start : start + width] = counter_values(columns[name], self._inputs.prior)
            start += width
        return tensors | {"pair_values": values}
