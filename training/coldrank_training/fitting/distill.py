"""Teaching the served network from a slower teacher."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from coldrank.bundle.card import Quality
from coldrank.features.values import Array, Columns, stack, take
from coldrank_training.examples.examples import is_replayed
from coldrank_training.fitting import distributed
from coldrank_training.fitting.candidate_dropout import CandidateDropout
from coldrank_training.fitting.candidates import POOL, POOL_PARTS, Pairs, catalog_rows, query_rows
from coldrank_training.fitting.dropout import FeatureDropout
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.fit import Fit, calibrated_quality
from coldrank_training.fitting.stream import Step
from coldrank_training.models import Network

_PAIRS_PER_USER = 4
_ROWS_PER_POOL = 2 * POOL  # training rows between one pool and the next, since a step draws one user per two rows
_RECALL_USERS, _RECALL_LIST = 300, 1000


@dataclass(frozen=True)
class Teacher:
    """The mean of some models' calibrated logits. It may read other features than its student does."""

    name: str
    data: EncodedDataset
    members: list[Network]
    valid: Quality

    @classmethod
    def of(cls, name: str, data: EncodedDataset, fits: list[Fit]) -> "Teacher":
        logits = np.mean([fit.logits * fit.model.calibration[0].cpu().numpy() for fit in fits], axis=0)
        return cls(name, data, [fit.model for fit in fits], calibrated_quality(fits[0].model, logits, data)[0])

    @cached_property
    def recall_set(self) -> tuple[Columns, Columns, Array, Array] | None:
        """Users, items, lists of those items, and the teacher's logits for them. None if there are too few items."""
        data, random = self.data, np.random.default_rng(0)
        items = catalog_rows(data.spec, data.dataset, random, 50_000)
        users = query_rows(data.snapshot, data.dataset.valid, random, _RECALL_USERS)
        pairs = Pairs(data.snapshot, users, items, data.device)
        if pairs.sizes["item"] < _RECALL_LIST or not data.spec.columns("item"):
            return None
        count = math.ceil(pairs.sizes["user"] / 3)
        lists = np.stack([random.choice(pairs.sizes["item"], _RECALL_LIST, replace=False) for _ in range(count)])
        return users, items, lists, pairs.lists(self.members, lists)


class DistillationLoss:
    """The squared error against the teacher's logits, on the log's own pairs and on pairs that it never showed.

    A pre-ranker scores every retrieved item, while the log holds only those that an earlier ranker liked. Users are
    drawn as the log has them; items half as the log has them and half evenly from the catalog.
    """

    def __init__(self, data: EncodedDataset, teacher: Teacher, seed: int) -> None:
        self._data, self._teacher, self._seed = data, teacher, seed
        self._dropout = FeatureDropout(data.encoder, data.device)
        self._candidate_dropout = CandidateDropout(data.encoder, data.device)
        self._pools: dict[int, tuple[Pairs, Pairs]] = {}

    def _pool(self, number: int) -> tuple[Pairs, Pairs]:
        """Some of the log's rows and of the catalog's items, as the student and as the teacher read them."""
        if number not in self._pools:
            self._pools.clear()
            data, teacher_data = self._data, self._teacher.data
            random = np.random.default_rng([self._seed, distributed.rank(), number])
            log = data.examples.train if is_replayed(data.spec) else data.dataset.train
            users = query_rows(teacher_data.snapshot, log.draw(POOL, random, POOL_PARTS), random)
            catalog, other = catalog_rows(data.spec, data.dataset, random), next(iter(users.values()))
            # An item keeps the timed values of its row, whoever it is paired with, so that they come from all moments.
            askers = take(users, random.integers(len(other), size=len(next(iter(catalog.values())))))
            catalog |= data.examples.store.timed("pair", askers | catalog)
            items = {name: stack([users.get(name, other), column]) for name, column in catalog.items()}
            own = Pairs(data.snapshot, users, items, data.device)
            self._pools[number] = (
                own,
                own if teacher_data is data else Pairs(teacher_data.snapshot, users, items, data.device),
            )
        return self._pools[number]

    def __call__(self, model: Network, step: Step) -> Tensor:
        data, generator = self._data, step.generator
        passed = step.number * data.train.total // data.steps_per_epoch // distributed.count()
        student, teacher = self._pool(passed // _ROWS_PER_POOL)
        count, logged = max(len(step.rows) // 2, 1), student.sizes["user"]
        users = torch.randint(logged, (count,), generator=generator)
        unshown = torch.randint(logged, student.sizes["item"], (count // 2 + 1,), generator=generator)
        items = torch.cat([users, unshown])
        own = torch.arange(count)
        others = torch.randint(len(items), ((_PAIRS_PER_USER - 1) * count,), generator=generator)
        drawn = users, items, own.repeat(_PAIRS_PER_USER), torch.cat([own, others])
        batch = student.batch(*drawn)
        targets = (batch if teacher is student else teacher.batch(*drawn)).mean_logits(self._teacher.members)
        self._dropout(batch.user | batch.item, generator)
        self._candidate_dropout(batch.pair, generator)
        errors = model.calibrated(batch.logits(model)) - targets
        return errors.square().mean() / 8  # logloss's own curvature at a probability of 1/2


def recall(data: EncodedDataset, model: Network, teacher: Teacher) -> float | None:
    """The share of the teacher's top 10 in the model's top 100, for validation users and 1,000 catalog items."""
    if teacher.recall_set is None:
        return None
    users, items, lists, answers = teacher.recall_set
    return recall_of(answers, Pairs(data.snapshot, users, items, data.device).lists([model], lists), 10, 100)


def recall_of(teacher: Array, student: Array, top: int, within: int) -> float:
    """Both are scores [lists, N] for the same candidates."""
    best = np.argsort(-teacher, axis=1, kind="stable")[:, :top]
    places = np.argsort(np.argsort(-student, axis=1, kind="stable"), axis=1)
    return float((np.take_along_axis(places, best, axis=1) < within).mean())
