"""What a request is answered with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from coldrank.features.values import Array
from coldrank.heads import main_scores
from coldrank.ids import Ids
from coldrank.request import Sent


@dataclass(slots=True)
class Ranking:
    model: str  # the version that scored
    items: Sent  # ids as they were sent or stored; positions in the request, if the spec has no item id
    predictions: Array  # float32 [n], or with several labels [n, labels]
    unknown_items: int
    seconds: dict[str, float] = field(default_factory=dict, compare=False)  # by stage
    candidates: int = field(default=0, compare=False)  # those that the request listed, or that "all" came to
    explanation: dict[str, Any] | None = field(default=None, compare=False)  # if the request asked for one
    labels: Sequence[str] = ()
    rank_values: Array | None = None  # float64 [n], if the request has a `rank_by`

    @property
    def scores(self) -> Array:
        """The main label's probabilities."""
        return main_scores(self.predictions)

    @property
    def objectives(self) -> dict[str, Array] | None:
        """With several labels, each one's predictions for an impression."""
        return dict(zip(self.labels, self.predictions.T.copy(), strict=True)) if len(self.labels) > 1 else None

    def reply(self) -> dict[str, Any]:
        """The body of the reply, for orjson."""
        items = orjson.Fragment(self.items.json()) if isinstance(self.items, Ids) else self.items
        reply: dict[str, Any] = {"model": self.model, "items": items, "scores": self.predictions}
        reply["unknown_items"] = self.unknown_items
        if objectives := self.objectives:
            reply |= {"scores": objectives[self.labels[0]], "objectives": objectives}
        if self.rank_values is not None:
            reply["rank_values"] = self.rank_values
        return reply if self.explanation is None else reply | {"explain": self.explanation}
