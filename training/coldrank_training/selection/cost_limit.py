"""What the load tests so far say about how much CPU a request may cost."""

import math
from dataclasses import dataclass

_SAME = 0.05  # costs within this share of each other are not told apart


@dataclass
class CostLimit:
    """A busy machine moves latencies far more than CPU time, so only a cost that is in doubt gets a load test."""

    passed: float = 0  # the highest cost that met the budget
    failed: float = math.inf  # the lowest that did not

    def verdict(self, cpu_ms: float) -> bool | None:
        """Whether this cost meets the budget, or None if that takes a load test."""
        if cpu_ms <= self.passed:
            return True
        return False if cpu_ms > (1 + _SAME) * self.failed else None

    def note(self, cpu_ms: float, fits: bool) -> None:
        """The result of a load test. It overrules an earlier one that contradicts it."""
        if fits:
            self.passed, self.failed = max(self.passed, cpu_ms), self.failed if self.failed > cpu_ms else math.inf
        else:
            self.passed, self.failed = self.passed if self.passed < cpu_ms else 0, min(self.failed, cpu_ms)
