"""A model's heads: one for each label, and how its logit becomes a prediction for an impression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coldrank.kinds.columns import Array
from coldrank.spec import Data, Strict


class LabelScale(Strict):
    """What training measured of a label after the first.

    A head predicts a *share* between 0 and 1: a binary label's probability, or where a number lies in its range.
    """

    low: float = 0
    span: float = 1
    share: float = 0.5  # the mean, over the rows that have the label which this one comes after
    weight: float = 1  # of its loss. A number counts for as much as its variance is below that of a coin


@dataclass(frozen=True)
class Head:
    """prediction = (low + span x sigmoid(logit)) x the prediction of the head that it comes `after`, if any."""

    name: str
    after: int | None = None
    scale: LabelScale = LabelScale()  # noqa: RUF009


def heads_of(data: Data, scales: Mapping[str, LabelScale]) -> tuple[Head, ...]:
    """The main label's comes first. A log of positives has one head, with no name."""
    further = (
        Head(name, data.labels.index(each.after) if each.after else None, scales.get(name, LabelScale()))
        for name, each in data.further_labels.items()
    )
    return Head(data.label or ""), *further


def spans_of(heads: Sequence[Head]) -> Array:
    """What each head's errors are measured against: 1 for a probability."""
    return np.array([head.scale.span for head in heads], np.float32)


def empty_scores(count: int, heads: Sequence[Head]) -> Array:
    """Room for the predictions of some candidates: float32 [count] with one head, and [count, heads] with several."""
    return np.empty(count if len(heads) == 1 else (count, len(heads)), np.float32)


def main_scores(scores: Array) -> Array:
    """The main label's, [count], out of such predictions."""
    return scores if scores.ndim == 1 else scores[:, 0]
