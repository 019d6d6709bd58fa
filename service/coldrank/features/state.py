"""What an encoder learns from the training rows."""

import math
from dataclasses import dataclass, field

import numpy as np

from coldrank.features.hashing import tuples
from coldrank.features.index import KeyIndex
from coldrank.features.timed import Range, Standardiser, timed_of
from coldrank.features.values import Array, Columns
from coldrank.features.vectors import VectorFeatures, components_of
from coldrank.heads import LabelScale
from coldrank.kinds import Fitted, kind_of
from coldrank.spec import Spec, Strict, is_timed


class RankerScale(Strict):
    """A rising curve from the scores of `train.teacher_column` to the logit of a click, as points to interpolate."""

    scores: tuple[float, ...]
    logits: tuple[float, ...]

    def logits_of(self, scores: Array) -> Array:
        """NaN where there is no score."""
        return np.where(np.isnan(scores), np.nan, np.interp(scores, self.scores, self.logits))


class Statistics(Strict):
    features: tuple[str, ...]  # those of the spec that the model reads
    widths: dict[str, int]  # each input's `Fitted.width`
    edges: dict[str, tuple[float, ...]]  # each input's `Fitted.scale`, if it has one
    prior: float  # the label rate. For a log of positives, one half
    ranges: dict[str, Range] = {}  # noqa: RUF012  # by timed feature and similarity
    horizon: float | None = None  # the most seconds past the newest event that it was trained to score at
    labels: dict[str, LabelScale] = {}  # noqa: RUF012  # those after the first
    positions: tuple[
        float, ...
    ] = ()  # by bucket of `data.position` and then by head: the terms that training starts with
    ranker: RankerScale | None = None


class Inputs:
    """The raw columns and histories of a spec, each with its kind and what was fitted to it."""

    def __init__(self, spec: Spec, statistics: Statistics) -> None:
        self.kinds = {name: kind_of(column) for name, column in spec.inputs().items()}
        self.fitted = {name: Fitted(width, statistics.edges.get(name, ())) for name, width in statistics.widths.items()}
        self.prior = statistics.prior
        known, prior = spec.all_features(), statistics.prior if spec.data.label else None
        self.timed = {name: timed_of(known[name], prior) for name in statistics.features if is_timed(known[name])}
        self._standardisers = {name: Standardiser(each) for name, each in statistics.ranges.items()}
        self.vectors = VectorFeatures(spec, statistics.features, self.fitted, statistics.ranges)

    def numbers(self, name: str, columns: Columns) -> Array:
        """What the tokens of a column of numbers are made from. For a vector, that is its components."""
        return columns[components_of(name) if name in self.vectors.components else name]

    def write_timed(self, name: str, columns: Columns, target: Array, start: int) -> None:
        """A timed feature's values as a model reads them, into the columns of `target` from `start` on."""
        self._standardisers[name].write(columns[name], target, start)

    def width(self, names: tuple[str, ...]) -> int:
        """The number of `tuples` a row."""
        return math.prod(self.fitted[name].width for name in names)

    def tuples(self, names: tuple[str, ...], columns: Columns) -> Array:
        """One key for each way to pick a value from each of these inputs, [n, width]."""
        if len(names) == 1:
            return self.kinds[names[0]].keys(columns[names[0]], self.fitted[names[0]])
        return tuples([self.tuples((name,), columns) for name in names])


@dataclass(frozen=True)
class Vocabularies:
    """The frequent values of all a side's features, salted by feature, and the frequent pairs of all crosses.

    A key's position decides its embedding row, so keys are only ever appended.
    """

    user: KeyIndex = field(default_factory=lambda: KeyIndex(np.empty(0, np.int64)))
    item: KeyIndex = field(default_factory=lambda: KeyIndex(np.empty(0, np.int64)))
    pairs: Array = field(default_factory=lambda: np.empty(0, np.int32))  # sums of two codes, most frequent first
