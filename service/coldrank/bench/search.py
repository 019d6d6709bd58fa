"""Finding the highest load that passes, in few probes."""

import math
from collections.abc import Callable

MISS_SHARE = 0.01
_PROBES = 6
_FIRST_STEP = 1.12
_RESOLUTION = 1.04


def first_guess(capacity_qps: float, slack_seconds: float) -> float:
    """In a queue with steady service, the share that waits past `t` is near `exp(-2 (capacity - load) t)`."""
    return min(max(capacity_qps + math.log(MISS_SHARE) / (2 * slack_seconds), 0.25 * capacity_qps), 0.9 * capacity_qps)


def highest_passing(passes: Callable[[float], bool], guess: float) -> float:
    """Step away from `guess` until a pass and a failure enclose the answer, then bisect. It is 0 if nothing passes.

    A pause of the machine can fail a probe but never pass one, so a load has failed only once it has failed twice.
    """
    passed, failed, qps, step = 0.0, math.inf, guess, _FIRST_STEP
    for _ in range(_PROBES):
        if passes(qps) or passes(qps):
            passed = qps
        else:
            failed = qps
        if failed <= passed * _RESOLUTION:
            break
        if passed and failed < math.inf:
            qps = math.sqrt(passed * failed)
        else:
            qps, step = qps * step if passed else qps / step, min(step * step, 2)
    return passed
