"""A request's values as the log's reader had them, where that reader judged by the whole column."""

import math
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import numpy as np

from coldrank.features.bags import BagEncoder
from coldrank.features.values import NO_VALUE, to_keys
from coldrank.spec import Data

_NO_VALUE = sorted({spelt for word in NO_VALUE for spelt in (word, word.lower(), word.upper())})


def _as_float32(value: float) -> str:
    is_widened = abs(value) < 1e38 and float(np.float32(value)) == value
    return str(float(str(np.float32(value))) if is_widened else value)


def _padded(places: int) -> Callable[[float], str]:
    return lambda value: f"{value:.{places}f}" if round(value, places) == value else str(value)


_DECIMALS = (str, _as_float32, *map(_padded, (2, 3, 4)))


class Respeller:
    """Turns `csv.missing` into null, and so `NA` and its like in a category whose vocabulary lacks them.

    A JSON number cannot say 1.50, or that it was a float32, so a category's decimal takes the vocabulary's spelling.
    """

    def __init__(self, data: Data, bags: Iterable[BagEncoder] = ()) -> None:
        self._missing, self._item_id = frozenset(data.csv.blanks()), data.item_id
        self._bags = {name: bag for bag in bags for name in bag.names if bag.has_vocabulary(name)}
        words, keys = np.array(_NO_VALUE), to_keys(_NO_VALUE)
        self._blanks = {name: set(words[~bag.knows(name, keys)].tolist()) for name, bag in self._bags.items()}

    def __call__(self, name: str, raw: list[Any]) -> list[Any]:
        if name == self._item_id:  # it is never missing, and most requests hold nothing else
            return raw
        if self._missing:
            raw = [None if self._is_missing(value) else value for value in raw]
        if name not in self._bags:
            return raw
        types = set(map(type, raw))
        if types.isdisjoint((str, float)) or not all(kind.__hash__ for kind in types):
            return raw
        changes: dict[Any, str | None] = {}
        if str in types:
            changes |= dict.fromkeys(self._blanks[name].intersection(raw))
        if float in types:
            changes |= self._decimals(name, {value for value in raw if type(value) is float})
        return [changes.get(value, value) for value in raw] if changes else raw

    def skips(self, name: str) -> bool:
        """Whether every integer stays as it is, and in a column of numbers every decimal too."""
        return name == self._item_id or not self._missing

    def keeps(self, name: str, value: str | float) -> bool:
        """Whether text, an integer, or a decimal in a column of numbers stays as it is."""
        return value not in self._blanks.get(name, ()) and not (self._missing and self._is_missing(value))

    def _is_missing(self, value: Any) -> bool:
        return isinstance(value, str | int | float) and str(value).strip() in self._missing

    def _decimals(self, name: str, values: set[float]) -> dict[float, str]:
        found: dict[float, str] = {}
        for spell in _DECIMALS:
            left = {value: spell(value) for value in values - found.keys() if math.isfinite(value) and value % 1}
            if not left:
                break
            known = self._bags[name].knows(name, to_keys(list(left.values())))
            found |= compress(left.items(), known)
        return found
