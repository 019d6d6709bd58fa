"""95% intervals for rates, where it is users who were assigned at random and not their events.

One user's events are alike, so they say less than as many events of different users would. Each figure here is
therefore a function of totals per group of users, and its variance is that among the groups (the delta method).
"""

import math
from typing import NamedTuple

import numpy as np

from coldrank.features.values import Array

LEAST_GROUPS = 10  # with an outcome, below which the normal approximation is too poor to give an interval


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


class Rate(NamedTuple):
    """float64 [groups] each."""

    sums: Array
    counts: Array

    @property
    def value(self) -> float:
        return float(self.sums.sum() / self.counts.sum())

    @property
    def errors(self) -> Array:
        """Each group's part in the error of `value`."""
        return np.asarray((self.sums - self.value * self.counts) / self.counts.sum())


def estimate(rate: Rate) -> Estimate | None:
    return _within(rate.value, rate.errors, rate) if rate.counts.any() else None


def lift(rate: Rate, control: Rate) -> Estimate | None:
    """The rate over the control's, less 1. The interval is made for the logarithm, which is nearer to normal."""
    if not rate.counts.any() or not control.counts.any() or control.value <= 0:
        return None
    if rate.value <= 0:
        return Estimate(rate.value / control.value - 1, None, None)
    errors = rate.errors / rate.value - control.errors / control.value
    value, *bounds = _within(math.log(rate.value / control.value), errors, rate, control)
    return Estimate(math.expm1(value or 0), *(None if bound is None else math.expm1(bound) for bound in bounds))


def _within(value: float, errors: Array, *rates: Rate) -> Estimate:
    groups = min(np.count_nonzero(rate.sums) for rate in rates)
    if groups < LEAST_GROUPS:
        return Estimate(value, None, None)
    freedom = groups - 1
    student = 1.96 + 2.372 / freedom + 3.1 / freedom**2  # the 97.5% quantile of Student's t, within 0.1%
    margin = student * math.sqrt(float(errors @ errors) * groups / freedom)
    return Estimate(value, value - margin, value + margin)
