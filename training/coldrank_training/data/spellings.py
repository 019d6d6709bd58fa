"""The way back from keys to the values that a client would send."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from coldrank.bundle.sample import Sample
from coldrank.features.values import MISSING, Columns, key_of
from coldrank.kinds import kind_of
from coldrank.spec import Spec

_VALUES_PER_COLUMN = 100_000
_HASHES_FROM = 2**32  # a smaller key is all but surely an integer


class Spellings:
    """Remembers the text behind each key: all of it for the id columns, the first values seen for the others.

    An integer is its own key, so a key that was not remembered still stands for its value exactly.
    """

    def __init__(self, spec: Spec) -> None:
        self._ids = (spec.data.user_id, spec.data.item_id)
        self._kinds = {name: kind_of(column) for name, column in spec.columns().items()}
        self._texts: dict[str, dict[int, str]] = defaultdict(dict)

    def note(self, values: Mapping[str, pa.ChunkedArray], columns: Columns) -> None:
        for name in columns.keys() & self._kinds.keys():  # further labels and the position have no spelling
            keys, kind, texts = columns[name], self._kinds[name], self._texts[name]
            is_full = len(texts) >= _VALUES_PER_COLUMN and name not in self._ids
            if is_full or not kind.keyed or pa.types.is_integer(values[name].type):
                continue
            distinct, first = np.unique(keys, return_index=True)
            for key, value in zip(
                distinct.tolist(), values[name].take(first // keys.shape[1]).to_pylist(), strict=True
            ):
                if abs(key) >= _HASHES_FROM and key != MISSING and key not in texts:
                    parts = kind.elements(value)
                    text = next((str(part).strip() for part in parts if key_of(part) == key), str(value))
                    if text.partition(".")[0] != str(key):
                        texts[key] = text

    def note_sample(self, sample: Sample) -> None:
        """The texts that an earlier run kept, which are those of all its items' ids and of its usual values."""
        rows = (*sample.users, *sample.contexts, *sample.items, *({self._ids[1] or "": id} for id in sample.item_ids))
        for name, value in (cell for row in rows for cell in row.items()):
            if (kind := self._kinds.get(name)) and kind.keyed:
                texts = (part for part in kind.elements(value) if isinstance(part, str))
                self._texts[name] |= {key_of(text, kind.options.exact_accents): text for text in texts}

    def value(self, name: str, key: int) -> int | str:
        """Integers that a JSON client might round are text."""
        return self._texts[name].get(key, key if abs(key) <= 2**53 else str(key))

    def cell(self, name: str, cell: list[Any]) -> Any:
        """One row of a column as JSON can hold it, or None where it is missing."""
        return self._kinds[name].to_json(cell, partial(self.value, name))
