"""The columns that the stages of ranking wrote into a log: a candidate's values, the ranker's score, and the position.

All of them differ between the items of a request and go with the label, and so does an outcome such as a play time.
Values can show that a column is an outcome, but seldom that it is none. So here, and only here, names count too.
"""

import re
from collections.abc import Iterable

import numpy as np

from coldrank.features.values import Array
from coldrank_training.data.profile import Profiled

_RETRIEVAL = r"recall\w*|retriev\w*|ann|knn|bm25|cosine|sim|similarity|[iu]2i"
_ORIGIN = r"sources?|src|channels?|strategy|generator|origin|algo|algorithm"
_SCORE = r"scores?|relevance"
_RANKER = r"(re)?rank(er|ing)?|final|pred\w*|p(ctr|cvr)|prob\w*"
_OUTCOME = r"watch\w*|play\w*|dwell|view\w*|engage\w*|rating|review|like\w*|reward|satisf\w*|feedback|exit|complet\w*"
_ACTION = (  # what a user did. Unlike an outcome, retrieval may be named after one, as in `click_i2i`
    r"click\w*|buy|purchas\w*|orders?|cart|pay\w*|conver\w*|shar(e|ed|ing)|read\w*|scroll\w*|comment\w*"
    r"|time|duration|seconds|secs?|minutes|ms|spen[dt]|revenue|profit|amount|labels?|target"
)
_POSITION = r"pos|position|slot|rank|index|idx|order"
_MOST_POSITIONS = 1000
_BEYOND_CHANCE = 4  # standard errors


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _is_named(column: Profiled, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in _words(column.name))


def is_named_for_an_outcome(column: Profiled, labels: Iterable[str]) -> bool:
    """As `watch_score` is, or `share_channel`, or a column whose name holds that of one of the `labels`."""
    if _is_named(column, _RETRIEVAL):
        return _is_named(column, _OUTCOME)
    own = set(_words(column.name))
    return _is_named(column, f"{_OUTCOME}|{_ACTION}") or any(set() < set(_words(each)) <= own for each in labels)


def is_named_for_retrieval(column: Profiled) -> bool:
    """As `recall_score` is, or as a category such as `source` is."""
    return _is_named(column, _RETRIEVAL) or (column.kind.keyed and _is_named(column, _ORIGIN))


def looks_like_a_score(column: Profiled, *, by_values_alone: bool) -> bool:
    """A smooth decimal that is named a score or, `by_values_alone`, is often negative, which an outcome hardly is."""
    if not column.kind.is_amount:
        return False
    values = column.values[column.present, 0]
    is_smooth = (values % 1 != 0).mean() > 0.5 and np.unique(values, return_counts=True)[1].max() < 0.1 * len(values)
    return bool(is_smooth and (_is_named(column, _SCORE) or (by_values_alone and (values < 0).mean() > 0.05)))


def is_the_rankers_score(column: Profiled, labels: Array) -> bool:
    """Whether a score is named for the ranker, or is a probability that the labels bear out."""
    values, labels = column.values[column.present, 0], labels[column.present]
    if _is_named(column, _RANKER):
        return True
    if values.min() < 0 or values.max() > 1:
        return False
    fifths = np.array_split(np.argsort(values), min(5, len(values)))
    expected, found = (np.array([each[rows].sum() for rows in fifths]) for each in (values, labels))
    return bool((np.abs(found - expected) <= 0.25 * expected + 3 * np.sqrt(expected)).all())


def position_among(columns: list[Profiled], labels: Array, in_one_request: tuple[Array, Array]) -> Profiled | None:
    """The column of small integers with at least two of three signs, or of several the one with the most.

    The signs are a name such as `slot`, that no two items of a request share a value, and that clicks fall as it grows.
    """

    def signs(column: Profiled) -> tuple[int, float]:
        fall = _fall(column, labels)
        found = _is_named(column, _POSITION), _never_repeats(column, *in_one_request), fall > _BEYOND_CHANCE
        return sum(found), fall

    counting = [each for each in columns if _counts_up(each) and not _is_named(each, _RETRIEVAL)]
    likely = [each for each in counting if not _is_shared(each, *in_one_request) and signs(each)[0] >= 2]
    return max(likely, key=signs, default=None)


def _counts_up(column: Profiled) -> bool:
    """Whether the values are integers from 0 or 1, with few gaps."""
    if not column.kind.is_amount or not 2 <= column.distinct <= _MOST_POSITIONS:
        return False
    values = column.values[column.present, 0]
    return bool(values.min() in (0, 1) and not (values % 1).any() and values.max() < 2 * column.distinct)


def _fall(column: Profiled, labels: Array) -> float:
    """How surely clicks get rarer as the value grows, in standard errors."""
    places, labels = np.log1p(column.values[column.present, 0]), labels[column.present]
    return -float(np.corrcoef(places, labels)[0, 1] * np.sqrt(len(labels))) if labels.std() else 0.0


def _repeats(column: Profiled, first: Array, second: Array) -> tuple[int, float]:
    """How many of the pairs of rows have the same value, and how many would by chance."""
    same = column.values[first, 0] == column.values[second, 0]
    return int(same.sum()), len(first) * float(((column.counts / column.counts.sum()) ** 2).sum())


def _never_repeats(column: Profiled, first: Array, second: Array) -> bool:
    same, by_chance = _repeats(column, first, second)
    return by_chance >= 10 and same <= 0.1 * by_chance


def _is_shared(column: Profiled, first: Array, second: Array) -> bool:
    """Whether the items of a request mostly agree in it, as they do in the number of a page."""
    return _repeats(column, first, second)[0] > 0.75 * len(first)
