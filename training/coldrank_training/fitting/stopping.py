"""When a fit is checked on the validation rows, and when it ends early."""

import math
from collections.abc import Sequence

Curve = Sequence[tuple[int, float]]  # the step and the validation score of each check

CLEAR = 0.002  # a difference in validation score that the order of the batches alone seldom makes
_GAIN = 1e-4
_LEAST_STEPS = 60  # between checks
_FREQUENT_CHECKS = 8  # after these, every other check is left out, since the running average moves ever more slowly
_PATIENCE = 3  # intervals without a gain, or a fifth of the steps so far if that is more
_TRIAL = 6  # intervals before a fit is judged against a rival that is still improving
_SLOWER = 1.5  # a fit may take this many times as many steps as its rival to reach a score
_CATCHING_UP = 4  # checks


def check_interval(steps_per_epoch: int) -> int:
    return max(math.ceil(steps_per_epoch / 2), _LEAST_STEPS)


def check_is_due(step: int, interval: int) -> bool:
    return step % (interval if step <= _FREQUENT_CHECKS * interval else 2 * interval) == 0


def has_stalled(curve: Curve, interval: int) -> bool:
    now, best, gained_at = curve[-1][0], -math.inf, 0
    for step, score in curve:
        best, gained_at = max(best, score), step if score > best + _GAIN else gained_at
    return now - gained_at >= max(_PATIENCE * interval, now / 5)


def is_hopeless(curve: Curve, rival: Curve, interval: int) -> bool:
    """Whether the fit is clearly behind `rival`, and not about to catch up at its present pace.

    A fit that is regularised more rises more slowly and may still end higher, so it is held against an earlier step.
    """
    if not rival or len(curve) < 2:
        return False
    peak = max(rival, key=lambda check: check[1])[0]
    if curve[-1][0] < min(peak + 1, _TRIAL * interval):
        return False
    (before, _), (now, _) = curve[-2:]
    gap = _best_until(rival, now / _SLOWER) - _best_until(curve, now)
    pace = _best_until(curve, now) - _best_until(curve, before)
    if now / _SLOWER < peak:  # the mark that it has to reach is still rising
        pace -= _best_until(rival, now / _SLOWER) - _best_until(rival, before / _SLOWER)
    return gap > CLEAR and gap > _CATCHING_UP * pace


def _best_until(curve: Curve, last: float) -> float:
    return max((score for step, score in curve if step <= last), default=-math.inf)
