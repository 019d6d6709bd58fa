"""The ranking of the whole catalog, from each shard's ranking of its own items."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from coldrank.features.index import KeyIndex
from coldrank.features.values import Array
from coldrank.ranking import Ranking


def merge(rankings: Sequence[Ranking], keys: Array, catalog: KeyIndex, top_k: int) -> Ranking:
    """`keys` are those of the rankings' items, end to end.

    Ties are broken as one server breaks them: by the row in the `catalog`, and among added items by the key.
    """
    rows, blends = catalog.find(keys), [each.rank_values for each in rankings if each.rank_values is not None]
    values = np.concatenate(blends or [each.scores for each in rankings])
    order = np.lexsort((keys, np.where(rows < 0, len(catalog), rows), -values))[:top_k]

    def picked(lists: Sequence[Sequence[object]]) -> list[object]:
        values = [value for each in lists for value in each]
        return [values[at] for at in order.tolist()]

    explanations = [each.explanation for each in rankings if each.explanation]
    return replace(
        rankings[0],
        items=picked([list(each.items) for each in rankings]),
        predictions=np.concatenate([each.predictions for each in rankings])[order],
        rank_values=values[order] if blends else None,
        seconds={stage: max(each.seconds[stage] for each in rankings) for stage in rankings[0].seconds},
        candidates=sum(each.candidates for each in rankings),
        explanation=explanations[0] | {"items": picked([e["items"] for e in explanations])} if explanations else None,
    )
