"""A network that goes on learning, with its optimizer and the running average of its weights that is published."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder
from coldrank.features.values import Array, Columns, take
from coldrank_export.staged import to_torch
from coldrank_training.fitting.dropout import FeatureDropout
from coldrank_training.fitting.fit import flushing_denormals
from coldrank_training.fitting.optimizer import state_of
from coldrank_training.models import MODELS
from coldrank_training.online.admission import admit, source_rows, table_sides
from coldrank_training.run import Run

BATCH = 256
_AVERAGE_STEPS = 10
# Beside Adam's usual 1e-8, this keeps a rarely seen embedding from leaping at each of its events.
_TABLE_EPSILON = 1e-3
# Embeddings' steps, in learning rates. A user's must be small: if each click lifted all that user's later scores, they
# would rank worse against the earlier ones. Pairs are frequent by admission, so they can follow a shift quickly.
_RATES = {"user": 0.3, "item": 7.0, "pair": 70.0}


class OnlineModel:
    """`state` has the parts `weights`, `average`, `optimizer` and `waiting`, as plain arrays."""

    def __init__(self, kind: str, encoder: Encoder, state: Mapping[str, Columns], learning_rate: float) -> None:
        self.kind, self._learning_rate = kind, learning_rate
        self._restore(encoder, state)

    @classmethod
    def of(cls, run: Run, learning_rate: float) -> "OnlineModel":
        """Adam keeps the run's estimate of each gradient's size. Its momentum is dropped: it points somewhere only for
        the last step's weights, and a run's are averaged or distilled."""
        moments = {name: array for name, array in run.optimizer.items() if name.endswith((":step", ":exp_avg_sq"))}
        moments |= {name.removesuffix("_sq"): 0 * array for name, array in moments.items() if name.endswith("_sq")}
        weights = run.model.arrays()
        state = {"weights": weights, "average": weights, "optimizer": moments, "waiting": {}}
        return cls(run.summary.model, run.snapshot.encoder, state, learning_rate)

    def state(self) -> dict[str, Columns]:
        return {
            "weights": self._model.arrays(),
            "average": self.average.arrays(),
            "optimizer": state_of(self._model, self._optimizer.state),
            "waiting": self._waiting,
        }

    def _restore(self, encoder: Encoder, state: Mapping[str, Columns]) -> None:
        self.encoder, self._waiting = encoder, state["waiting"]
        self._model = MODELS[self.kind](encoder).train().restored(state["weights"])
        self.average = MODELS[self.kind](encoder).eval().requires_grad_(False).restored(state["average"])
        # No weight decay: in one pass, it would wear away every id that is not in today's traffic.
        parameters, tables = dict(self._model.named_parameters()), table_sides(self._model)
        groups: list[dict[str, Any]] = [{"params": [each for name, each in parameters.items() if name not in tables]}]
        for name, side in tables.items():
            groups.append({"params": parameters[name], "eps": _TABLE_EPSILON, "lr": _RATES[side] * self._learning_rate})
        self._optimizer = torch.optim.Adam(groups, self._learning_rate, fused=True)
        for key, array in state["optimizer"].items():
            name, _, part = key.rpartition(":")
            shape = () if part == "step" else parameters[name].shape
            self._optimizer.state[parameters[name]][part] = torch.tensor(array).reshape(shape)

    def _grow(self, examples: Events) -> None:
        columns, count = take(examples.columns, examples.views), int(examples.views.sum())
        encoder, self._waiting = admit(self.encoder, self._waiting, columns)
        sources, tables = source_rows(self.encoder, encoder, columns, count), table_sides(self._model)
        state = self.state()
        for part in ("weights", "average", "optimizer"):
            for key, array in state[part].items():
                name, _, moment = key.partition(":")
                if name in tables and moment != "step":
                    state[part][key] = array[sources[tables[name]]]
        self._restore(encoder, state)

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
        live, averaged = [each.detach() for each in self._model.parameters()], list[Tensor](self.average.parameters())
        scale, shift = self._model.calibration.tolist()
        scores = np.empty(len(examples), np.float32)
        for start in range(0, len(examples), BATCH):
            batch = examples.take(slice(start, start + BATCH))
            x = to_torch(self.encoder.encode(batch.columns, len(batch)))
            with torch.no_grad():
                scores[start : start + BATCH] = self.average.probabilities(x).numpy()
            dropout(x, generator)
            # Feedback is not sampled, so the loss is on the served logit, the correction for sampling included.
            logits = self._model(x) * scale + shift
            # Logloss is softplus(z) - click z. A late click adds just the term that its impression lacked.
            losses = functional.softplus(logits) * torch.tensor(batch.views) - logits * torch.tensor(batch.labels)
            self._optimizer.zero_grad()
            (losses.sum() / BATCH).backward()
            self._optimizer.step()
            torch._foreach_lerp_(averaged, live, 1 / _AVERAGE_STEPS)
        return scores
