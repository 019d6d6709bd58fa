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
    if not rate.counts.any():
        return None
    value, margin = rate.value, _margin(rate.errors, rate)
    return Estimate(value, value - margin, value + margin) if margin < math.inf else Estimate(value, None, None)


def lift(rate: Rate, control: Rate) -> Estimate | None:
    """The rate over the control's, less 1. The interval is made for the logarithm, which is nearer to normal.

    A ratio has no bounds while either of its terms may be zero.
    """
    if not rate.counts.any() or not control.counts.any() or control.value <= 0:
        return None
    ratio = rate.value / control.value
    if any(each.value <= _margin(each.errors, each) for each in (rate, control)):
        return Estimate(ratio - 1, None, None)
    factor = math.exp(_margin(rate.errors / rate.value - control.errors / control.value, rate, control))
    return Estimate(ratio - 1, ratio / factor - 1, ratio * factor - 1)


def _margin(errors: Array, *rates: Rate) -> float:
    """Half the width of the interval. It is infinite while too few groups have the outcome."""
    groups = min(np.count_nonzero(rate.sums) for rate in rates)
    if groups < LEAST_GROUPS:
        return math.inf
    freedom = groups - 1
    student = 1.96 + 2.372 / freedom + 3.1 / freedom**2  # the 97.5% quantile of Student's t, within 0.1%
    return float(student * math.sqrt(errors @ errors * groups / freedom))
