"""Stray times: the few that lie far from the rest of a log, as those of an unset clock or a mistyped year do."""

import numpy as np

from coldrank.errors import DataError
from coldrank.features.stamps import SECOND
from coldrank.features.values import Array
from coldrank.spec.durations import UNITS
from coldrank_training.data.log import StoredLog

_SAMPLED_TIMES = 100_000
_STRAY_SHARE = 0.01  # of the rows at the most, at either end
_LEAST_GAP = UNITS["w"] * SECOND  # before times that are refused


def sampled_times(log: StoredLog) -> Array:
    """Sorted, and with the newest among them. There are none if the log has no times."""
    stride = len(log) // _SAMPLED_TIMES + 1
    times = [np.sort(part.times)[::-stride].copy() for part in log.only(()) if part.times is not None]
    return np.sort(np.concatenate([np.empty(0, np.int64), *times]))


def early_time(times: Array) -> int:
    """One that only strays could precede."""
    return int(np.quantile(times, _STRAY_SHARE, method="higher"))


def true_start(first: int, times: Array) -> int:
    """The `first` time of a log, unless its oldest few rows make up most of its span. `times` are sorted."""
    early = early_time(times)
    return early if early - first > times[-1] - early else first


def check_newest(log: StoredLog, column: str | None) -> None:
    """Counters fade up to the newest event, so one late stray would leave the served model with empty ones."""
    if len(times := sampled_times(log)) < 1 / _STRAY_SHARE:
        return
    newest = times[int((len(times) - 1) * (1 - _STRAY_SHARE)) :]
    gaps = np.flatnonzero(np.diff(newest) > max(newest[0] - early_time(times), _LEAST_GAP))
    if len(gaps):
        usual, stray = newest[gaps[0] : gaps[0] + 2].astype("datetime64[us]").astype("datetime64[s]")
        raise DataError(
            f"column {column!r}: the log ends at {usual}, but for a few rows from {stray} on. The model would be "
            "served as if nothing had happened in between. Correct the times of those rows, or remove them"
        )
