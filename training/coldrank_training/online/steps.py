"""The rows of each step of online learning, and its loss."""

import math
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from coldrank.events.batch import Events
from coldrank.events.requests import by_request
from coldrank.features.encoder import Encoder
from coldrank.features.values import Array
from coldrank.live.outcomes import as_before
from coldrank_export.staged import Batch, to_torch
from coldrank_training.examples.replay import steps_of
from coldrank_training.fitting.objectives import Loss, loss_within_requests
from coldrank_training.fitting.targets import targets_of
from coldrank_training.models import Network

_BATCH, _DRAWN_BATCH = 256, 1024  # rows. With drawn negatives, a request has about 40
# Feedback is not sampled, so this loss is on the served logits, which include the training log's correction for that.
_LOSS = Loss()


def batches(examples: Events) -> list[Array]:
    """The places of each step's rows. A request's rows stay together, where its first one is.

    Late labels are spread evenly over the steps. Together they would make one huge gradient, after which Adam takes
    small steps for a long time.
    """
    size, shown = _BATCH if examples.chances is None else _DRAWN_BATCH, np.flatnonzero(examples.views)
    order, firsts = by_request(shown if examples.requests is None else examples.requests[shown])
    steps = [shown[order[step]] for step in steps_of(firsts, size)]
    late = np.flatnonzero(~examples.views)
    corrections = np.array_split(late, max(1, len(steps), math.ceil(len(late) / size)))
    both = (np.concatenate(pair) for pair in zip_longest(steps, corrections, fillvalue=late[:0]))
    return [rows for rows in both if len(rows)]


def loss_of_step(model: Network, encoder: Encoder, x: Batch, batch: Events) -> Tensor:
    """A sum over the rows, divided by those of a full batch."""
    logits = model(x)
    if batch.requests is not None and batch.chances is not None:
        # A round is far shorter than the horizon that scores are about, so its labels say only which items lead.
        requests = torch.tensor(np.unique(batch.requests, return_inverse=True)[1])
        drawn = model.calibrated(logits) - torch.tensor(batch.chances).log()
        return loss_within_requests(drawn, torch.tensor(batch.labels), requests) * len(batch) / _DRAWN_BATCH

    def total(rows: Array, events: Events, *, compared: bool = False) -> Tensor:
        if not len(events):
            return torch.zeros(())
        targets = targets_of(encoder, events)
        if compared and (requests := events.requests) is not None:
            targets["new_request"] = np.r_[True, requests[1:] != requests[:-1]][:, None]
        return _LOSS(model, logits[torch.tensor(rows)], to_torch(targets)) * len(events)

    views = batch.views
    if views.all():
        return total(views, batch, compared=True) / _BATCH
    # A late label's impression was already learned without it, so its row adds only the difference that it makes.
    late = batch.take(~views)
    correction = total(~views, late) - total(~views, as_before(late, encoder.spec.data))
    return (total(views, batch.take(views), compared=True) + correction) / _BATCH
