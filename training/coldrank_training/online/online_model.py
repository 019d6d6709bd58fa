"""A network that goes on learning, with its optimizer and the running average of its weights that is published."""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder
from coldrank.features.values import Array, Columns
from coldrank_export.staged import to_torch
from coldrank_training.checkpoint import Parts
from coldrank_training.fitting.dropout import FeatureDropout
from coldrank_training.fitting.loop import TrainingLoop, flushing_denormals
from coldrank_training.fitting.objectives import loss_of, loss_within_requests
from coldrank_training.fitting.optimizer import TableSettings, without_momentum
from coldrank_training.models import MODELS, Network
from coldrank_training.online.admission import admit, grown, source_rows, table_sides
from coldrank_training.online.ownership import owners_in, personal_embeddings, united
from coldrank_training.run import Run

BATCH, _DRAWN_BATCH = 256, 1024  # rows. With drawn negatives, a request has about 40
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

    def _grow(self, events: Events) -> None:
        columns, count = events.columns, len(events)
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
        if not len(examples):
            return np.empty(0, np.float32)
        if (real := examples.views if examples.chances is None else examples["label"]).any():
            self._grow(examples.take(real))
        dropout, generator = FeatureDropout(self.encoder, torch.device("cpu")), torch.Generator().manual_seed(seed)
        scale, shift = self._loop.model.calibration.tolist()
        scores = np.empty(len(examples), np.float32)
        for rows in _batches(examples):
            batch = examples.take(rows)
            x = to_torch(self.encoder.encode(batch.columns, len(batch)))
            with torch.no_grad():
                scores[rows] = self.average.probabilities(x).numpy()
            dropout(x, generator)
            # Feedback is not sampled, so the loss is on the served logit, the correction for sampling included.
            self._loop.step(_loss(self._loop.model(x) * scale + shift, batch))
            self._loop.update_average(1 / _AVERAGE_STEPS)
        return scores


def _batches(examples: Events) -> list[Array]:
    """The places of each step's rows. A request's rows stay together, where its first one is."""
    order, size = np.arange(len(examples)), BATCH if examples.chances is None else _DRAWN_BATCH
    firsts = order
    if examples.requests is not None:
        _, starts, owners = np.unique(examples.requests, return_index=True, return_inverse=True)
        order = np.argsort(starts[owners], kind="stable")
        firsts = starts[owners][order]
    return np.split(order, np.unique(np.searchsorted(firsts, firsts[::size]))[1:])


def _loss(logits: Tensor, batch: Events) -> Tensor:
    """A sum over the rows, divided by those of a full batch."""
    labels, views = torch.tensor(batch.labels), torch.tensor(batch.views)
    if batch.requests is None:
        losses = functional.binary_cross_entropy_with_logits(logits[views], labels[views], reduction="sum")
    elif batch.chances is not None:
        # A round is far shorter than the horizon that scores are about, so its labels say only which items lead.
        requests = torch.tensor(np.unique(batch.requests, return_inverse=True)[1])
        drawn = logits - torch.tensor(batch.chances).log()
        return loss_within_requests(drawn, labels, requests) * len(batch) / _DRAWN_BATCH
    else:
        shown = batch.requests[batch.views]
        starts = {"new_request": torch.tensor(np.r_[True, shown[1:] != shown[:-1]])[:, None]}
        losses = loss_of(logits[views], labels[views], starts) * len(shown) if len(shown) else torch.zeros(())
    # Logloss is softplus(z) - click * z. A late click's impression was already learned as a non-click, so the click's
    # row adds only the correction, -z.
    return (losses - logits[~views].sum()) / BATCH
