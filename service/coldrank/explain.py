"""The values that a request's scores were worked out from, in a form that a person can read."""

from collections import ChainMap
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import RequestError
from coldrank.features.values import MISSING, Array, Columns
from coldrank.features.vectors import Likeness
from coldrank.kinds import kind_of
from coldrank.request import ScoreRequest
from coldrank.spec import Combine, Counter, Match, Similarity
from coldrank.spelling import sampled_texts, spelt, texts_in

MAX_EXPLAINED = 1000  # items of one reply
Spell = Callable[[int], Any]


def check_explainable(request: ScoreRequest, candidates: int) -> None:
    if min(candidates, request.top_k or candidates) > MAX_EXPLAINED:
        raise RequestError("explain", f"covers up to {MAX_EXPLAINED:,} items; send fewer, or set a smaller top_k")


class Explainer:
    """For one bundle. Any number of threads may share it."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._encoder = bundle, bundle.snapshot.encoder
        inputs = {name: column for side in self._encoder.inputs.values() for name, column in side.items()}
        self._kinds = {name: kind_of(column) for name, column in inputs.items()}
        self._timed = {name: each for side in self._encoder.timed.values() for name, each in side.items()}

    @cached_property
    def _sampled_texts(self) -> dict[int, str]:
        return sampled_texts(self._bundle)

    def __call__(
        self, request: ScoreRequest, source: FeatureSnapshot, columns: Columns, count: int, moment: int | None
    ) -> dict[str, Any]:
        """`columns` is all that the encoder read: a row for the user, and one for each of the reply's `count` items."""
        texts = ChainMap(texts_in([request.user, request.context, request.items]), self._sampled_texts)

        @cache
        def spell(key: int) -> Any:
            value = spelt(key, texts, source.attributes)
            return {"key": str(key)} if value is None else value

        rows = max(count, 1)
        columns = self._encoder.blank() | {name: column for name, column in columns.items() if len(column)}
        columns = {name: np.broadcast_to(column, (rows, *column.shape[1:])) for name, column in columns.items()}
        unseen = self._unseen(columns, rows)
        for name in self._kinds.keys() & self._encoder.vectors.sides.keys():
            vectors = self._encoder.vectors.located(name, columns, source.tables).read()
            columns[name] = np.where(vectors.any(axis=1, keepdims=True), vectors, np.nan)

        def record(names: list[str], row: int) -> dict[str, Any]:
            return {
                "values": {name: self._value(name, columns, row, spell) for name in names},
                "unseen": [name for name in names if name in unseen and unseen[name][row]],
            }

        sides = {name: source.spec.side(name) for name in (*self._kinds, *self._encoder.features)}
        of_user, of_item = ([name for name in sides if (sides[name] == "user") == wanted] for wanted in (True, False))
        moment = source.newest if moment is None else moment
        return {
            "time": None if moment is None else f"{np.datetime64(moment, 'us')}Z".replace(".000000", ""),
            "user": record(of_user, 0),
            "items": [record(of_item, row) for row in range(count)],
        }

    def _unseen(self, columns: Columns, rows: int) -> dict[str, Array]:
        """Per feature with a vocabulary, bool [rows]: whether it has a value without an embedding of its own."""
        found = self._encoder.crosses.candidates.unknown(columns, self._encoder.vocabularies.pairs)
        for bag in self._encoder.bags.values():
            is_unknown = bag.encode(columns, rows)[0][:, bag.keyed_tokens] == bag.missing_rows + 1
            owners = bag.owners[bag.keyed_tokens]
            found |= {bag.names[owner]: is_unknown[:, owners == owner].any(axis=1) for owner in np.unique(owners)}
        return found

    def _value(self, name: str, columns: Columns, row: int, spell: Spell) -> Any:
        if name in self._kinds:
            return self._kinds[name].to_json(columns[name][row].tolist(), spell)
        if name in self._timed:
            return self._timed[name].explained(columns[name][row])
        match self._encoder.features[name]:
            case Counter():
                return dict(zip(("clicks", "views"), columns[name][row].tolist(), strict=True))
            case Similarity():
                return Likeness.explained(columns[name][row])
            case Match(match=(first, second)):
                shared = np.intersect1d(columns[first][row], columns[second][row])
                return {"shared": [spell(key) for key in shared.tolist() if key != MISSING]}
            case Combine(combine=operands):
                return [self._value(operand, columns, row, spell) for operand in operands]
        return columns[name][row].tolist()
