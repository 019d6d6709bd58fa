"""A network that goes on learning, with its optimizer and the running average of its weights that is published."""

import copy

import numpy as np
import torch
from torch.nn import functional

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder
from coldrank.features.values import Array, Columns, take
from coldrank_export.staged import to_torch
from coldrank_training.checkpoint import Parts
from coldrank_training.fitting.dropout import FeatureDropout
from coldrank_training.fitting.loop import TrainingLoop, flushing_denormals
from coldrank_training.fitting.optimizer import TableSettings, without_momentum
from coldrank_training.models import MODELS, Network
from coldrank_training.online.admission import admit, grown, source_rows, table_sides
from coldrank_training.online.ownership import owners_in, personal_embeddings, united
from coldrank_training.run import Run

BATCH = 256
_AVERAGE_STEPS = 10
# A user's embedding must move slowly: if each click lifted all that user's later scores, they would rank worse against
# the earlier ones. Pairs are frequent by admission, so they can follow a shift quickly. The large epsilon keeps a
# rarely seen embedding from leaping at each of its events. There is no weight decay: in one pass, it would wear away
# every id that is not in today's traffic.
_TABLES = {side: TableSettings(factor, epsilon=1e-3) for side, factor in {"user": 0.3, "item": 7, "pair": 70}.items()}


class OnlineModel:
    """`state` has the parts `weights`, `average`, `optimizer`, `waiting` and `owners`, as plain arrays."""

    def __init__(self, kind: str, encoder: Encoder, state: Parts, learning_rate: float) -> None:
        self.kind, self._learning_rate = kind, learning_rate
        self._restore(encoder, state)

    @classmethod
    def of(cls, run: Run, learning_rate: float) -> "OnlineModel":
        weights = run.model.arrays()
        state = {"weights": weights, "average": weights, "optimizer": without_momentum(run.optimizer), "waiting": {}}
        return cls(run.summary.model, run.snapshot.encoder, state, learning_rate)

    @property
    def average(self) -> Network:
        return self._loop.average

    def lifted(self, lift: float) -> Network:
        """A copy of the average, with this added to every logit."""
        network = copy.deepcopy(self.average)
        network.calibration[1] += lift
        return network

    def state(self) -> dict[str, Columns]:
        return self._loop.state() | {"waiting": self._waiting, "owners": self._owners}

    def _restore(self, encoder: Encoder, state: Parts) -> None:
        self.encoder, self._waiting, self._owners = encoder, state["waiting"], state.get("owners", {})
        sides = table_sides(model := MODELS[self.kind](encoder))
        self._loop = TrainingLoop(model, self._learning_rate, lambda name: _TABLES[sides[name]])
        self._loop.restore(state)

    def _grow(self, examples: Events) -> None:
        columns, count = take(examples.columns, examples.views), int(examples.views.sum())
        encoder, waiting = admit(self.encoder, self._waiting, columns)
        owners = united(self._owners, owners_in(encoder, personal_embeddings(encoder), columns))
        kept = [encoder.vocabularies.user.keys, encoder.vocabularies.pairs, *(each[:, 0] for each in waiting.values())]
        owners = {name: rows[np.isin(rows[:, 0], np.concatenate(kept))] for name, rows in owners.items()}
        sources = source_rows(self.encoder, encoder, columns, count)
        state = {part: grown(arrays, self.average, sources) for part, arrays in self._loop.state().items()}
        self._restore(encoder, state | {"waiting": waiting, "owners": owners})

    @torch.no_grad()
    def score(self, examples: Events) -> Array:
        x = to_torch(self.encoder.encode(examples.columns, len(examples)))
        return self.average.probabilities(x).numpy()

    @flushing_denormals()
    def learn(self, examples: Events, seed: int) -> Array:
        """One pass, in order, over events that have the histories and counters of their own moment.

        Returns each row's score from just before its batch was learned."""
        if examples.views.any():
            self._grow(examples)
        dropout, generator = FeatureDropout(self.encoder, torch.device("cpu")), torch.Generator().manual_seed(seed)
        scale, shift = self._loop.model.calibration.tolist()
        scores = np.empty(len(examples), np.float32)
        for start in range(0, len(examples), BATCH):
            batch = examples.take(slice(start, start + BATCH))
            x = to_torch(self.encoder.encode(batch.columns, len(batch)))
            with torch.no_grad():
                scores[start : start + BATCH] = self.average.probabilities(x).numpy()
            dropout(x, generator)
            # Feedback is not sampled, so the loss is on the served logit, the correction for sampling included.
            logits = self._loop.model(x) * scale + shift
            # Logloss is softplus(z) - click * z. A late click's impression was already learned as a non-click, so
            # the click's row adds only the correction, -z.
            losses = functional.softplus(logits) * torch.tensor(batch.views) - logits * torch.tensor(batch.labels)
            self._loop.step(losses.sum() / BATCH)
            self._loop.update_average(1 / _AVERAGE_STEPS)
        return scores
