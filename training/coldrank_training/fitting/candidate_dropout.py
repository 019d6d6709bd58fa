"""Teaching a model to rank without a candidate's values, which a log has on every row and a request may lack."""

import numpy as np
import torch

from coldrank.features.counts import Counts, Tallies
from coldrank.features.decay import Decay
from coldrank.features.encoder import Encoder
from coldrank.features.layers import Layers
from coldrank.features.stamps import stamps
from coldrank.features.values import MISSING, Array
from coldrank_export.staged import Batch, to_torch

_SHARE = 0.1  # of the rows. Half of these lose every value, and the others each value by itself


class CandidateDropout:
    """A lost value is missing for every feature that reads it, as it would be in a request."""

    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        crosses, self._columns = encoder.crosses, list(encoder.inputs["candidate"])
        unseen = {name: _unseen(each) for name, each in encoder.timed["pair"].items() if isinstance(each, Decay)}
        self._blank = to_torch(crosses.values(encoder.blank() | unseen), device) if self._columns else {}

        def readers(widths: dict[str, int]) -> Array:
            """[candidate columns, a tensor's columns]: 1 where the second reads the first."""
            sources = [crosses.candidates.sources.get(name, ()) for name, width in widths.items() for _ in range(width)]
            return np.array([[column in read for read in sources] for column in self._columns], np.float32)

        layouts = {"pair_values": crosses.dense, "pair_codes": crosses.candidates.coded}
        self._readers = to_torch({name: readers(layouts[name]) for name in layouts.keys() & self._blank.keys()}, device)

    def __call__(self, x: Batch, generator: torch.Generator) -> None:
        """Changes the last rows of `x`, which is shuffled, in place."""
        if not (names := self._readers.keys() & x.keys()):
            return
        total = len(x[min(names)])
        count = min(max(int(total * _SHARE), 1), total // 2)
        uniform = torch.rand(count, 1 + len(self._columns), generator=generator)
        lost, rows = ((uniform[:, :1] < 0.5) | (uniform[:, 1:] < 0.5)).float(), slice(total - count, total)
        for name in names:
            blanked = lost.to(x[name].device) @ self._readers[name] > 0
            x[name][rows] = torch.where(blanked, self._blank[name], x[name][rows])


def _unseen(counter: Decay) -> Array:
    """A fading counter's values for a key that no event has had."""
    empty, now = Tallies(Counts.empty(counter.row_width), Layers()), stamps(0)
    return counter.values(empty, np.full((1, 1), MISSING), np.array([now]), now)
