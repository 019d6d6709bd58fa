"""Timed features: those whose values depend on the moment that they are read at. Each is a few dense numbers."""

from typing import Self

import numpy as np

from coldrank.features.decay import Decay
from coldrank.features.related import Recents
from coldrank.features.stamps import SECOND
from coldrank.features.values import Array
from coldrank.native.library import core, pointer
from coldrank.spec import Clock, Counter, Feature, Related, Since, Strict

_LEAST_SPREAD = 0.4  # so that a value which hardly varied in training is not magnified
_THURSDAY = 3  # the weekday of 1 January 1970, counted from Monday


class Age:
    """A model reads log(1 + the minutes since a time), and whether that time is missing."""

    width = 2

    def values(self, column: Array, times: Array) -> Array:
        """float32 [n, 2] from seconds [n, 1] or [1, 1], and `times` in microseconds, [n] or [1]."""
        if core is None:
            minutes = (times / SECOND - column[:, 0]) / 60
            ages = np.log1p(np.fmin(np.fmax(minutes, 0), 1e9))  # fmax drops a NaN
            return np.stack([ages, np.isnan(minutes)], axis=1, dtype=np.float32)
        values = np.empty((len(times) if len(column) == 1 else len(column), 2), np.float32)
        seconds = pointer(np.ascontiguousarray(column, np.float64))
        if core.cr_ages(seconds, len(seconds), pointer(times), len(times), pointer(values), len(values)):
            raise ValueError(f"{len(times)} times do not fit a column of the shape {column.shape}")
        return values

    def explained(self, values: Array) -> dict[str, float] | None:
        return None if values[1] else {"minutes": round(float(np.expm1(float(values[0]))), 3)}


class Dial:
    """A model reads a 1 for the hour or the weekday, and a 0 for each of the others."""

    def __init__(self, feature: Clock) -> None:
        seconds, self.width, start = (3600, 24, 0) if feature.clock == "hour" else (86_400, 7, _THURSDAY)
        self._unit, self._rows = seconds * SECOND, np.roll(np.eye(self.width, dtype=np.float32), start, axis=1)

    def values(self, times: Array) -> Array:
        return np.asarray(self._rows.take(times // self._unit % self.width, axis=0))

    def explained(self, values: Array) -> int:
        """The hour, or the weekday from 0 for Monday."""
        return int(values.argmax())


Timed = Decay | Recents | Age | Dial


def timed_of(feature: Feature, prior: float | None) -> Timed:
    match feature:
        case Counter():
            return Decay(feature, prior)
        case Related():
            return Recents(feature)
        case Since():
            return Age()
        case Clock():
            return Dial(feature)
    raise TypeError(f"{feature} is not timed")


class Range(Strict):
    """What each of a feature's values was like in training."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    mean: tuple[float, ...]
    spread: tuple[float, ...]

    @classmethod
    def of(cls, values: Array) -> Self:
        values = values.astype(np.float64)
        figures = values.min(0), values.max(0), values.mean(0), np.maximum(values.std(0), _LEAST_SPREAD)
        return cls(**dict(zip(cls.model_fields, (each.tolist() for each in figures), strict=True)))


class Standardiser:
    """Holds values within their training range, so that no count or age ever takes a model to where it has not been."""

    def __init__(self, trained: Range) -> None:
        self._figures = np.array([trained.low, trained.high, trained.mean, np.reciprocal(trained.spread)], np.float32)
        self._for_the_core = pointer(self._figures)

    def write(self, values: Array, target: Array, start: int) -> None:
        """`values` [n, width] go to the columns from `start` on of `target`, which is contiguous and float32."""
        width = self._figures.shape[1]
        if core is None or values.shape != (len(target), width):
            low, high, mean, factor = self._figures
            target[:, start : start + width] = (values.clip(low, high) - mean) * factor
        else:
            source, columns = pointer(np.ascontiguousarray(values, np.float32)), pointer(target)
            if core.cr_standardise(source, len(values), width, self._for_the_core, columns, start, target.shape[1]):
                raise ValueError(f"{width} columns from {start} on do not fit rows of {target.shape[1]}")
