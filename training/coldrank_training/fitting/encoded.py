"""A data set, encoded for one choice of features."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from coldrank.bundle.activity import Activity
from coldrank.bundle.origin import Origin
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.engines.torch.cuda import probe_cuda
from coldrank.errors import DataError, DeviceError, SpecError
from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder, Tensors
from coldrank.features.store import FeatureStore
from coldrank.spec import Spec
from coldrank_export.staged import Batch, to_torch
from coldrank_training.data.log import Dataset
from coldrank_training.examples.examples import Examples, is_replayed
from coldrank_training.fitting import distributed
from coldrank_training.fitting.dropout import new_item_shares
from coldrank_training.fitting.stream import Stream
from coldrank_training.fitting.targets import targets_of
from coldrank_training.fitting.vocabulary import fit_encoder
from coldrank_training.metrics import Evaluator
from coldrank_training.models import MODELS

_CHUNK = 32768


def pick_device(name: str) -> torch.device:
    """`auto` takes the GPU only if torch can really run on it. Under `torchrun`, each rank tries its own."""
    if name == "cpu":
        return torch.device("cpu")
    try:
        probe_cuda(torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)))
    except DeviceError as error:
        if name == "cuda":
            raise DeviceError(f"CUDA is not in use: {error}") from error
        if torch.cuda.is_available():
            warnings.warn(f"Training on the CPU, since {error}", stacklevel=1)
        return torch.device("cpu")
    return torch.device("cuda")


def features_for(model: str, spec: Spec, features: Sequence[str] | None = None) -> list[str]:
    """Those of `features` (by default, the spec's) that the model can read."""
    if model not in MODELS:
        raise SpecError(f"there is no model {model!r}; choose from {', '.join(MODELS)}")
    names = [name for name in spec.all_features() if features is None or name in features]
    return [name for name in names if MODELS[model].reads_crosses or spec.side(name) != "pair"]


def rows_of(x: Batch, rows: torch.Tensor | slice) -> Batch:
    if isinstance(rows, slice):
        return {name: tensor[rows] for name, tensor in x.items()}
    return {name: tensor.index_select(0, rows) for name, tensor in x.items()}


def snapshot_of(
    encoder: Encoder, store: FeatureStore, dataset: Dataset, origin: Origin, activity: Activity | None
) -> FeatureSnapshot:
    """What one encoder reads of a merged store that has every feature of the spec."""
    counts = {name: table for name, table in store.counts.items() if name in encoder.features}
    neighbours = {name: table for name, table in store.neighbours.items() if name in encoder.features}
    return FeatureSnapshot(
        encoder,
        store.users,
        dataset.items,
        counts,
        origin,
        dataset.attributes,
        activity,
        neighbours=neighbours,
        newest=store.newest,
    )


def encode_log(snapshot: FeatureSnapshot, log: Events, device: torch.device) -> Batch:
    """Held-out rows as the server would see them, with the snapshot's features unless they carry their own."""
    whole: Tensors = {}
    for start in range(0, len(log), _CHUNK):
        part = log.take(slice(start, start + _CHUNK))
        for name, array in snapshot.encoder.encode(
            snapshot.completed(part.columns, times=part.times), len(part)
        ).items():
            whole.setdefault(name, np.empty((len(log), array.shape[1]), array.dtype))[start : start + _CHUNK] = array
    return to_torch(whole, device)


@dataclass(frozen=True)
class EncodedDataset:
    examples: Examples
    snapshot: FeatureSnapshot
    train: Stream  # each row with the histories and counters of its own moment
    valid_rows: Events
    device: torch.device
    batch_size: int | None = None  # unless the spec has one

    @classmethod
    def of(cls, spec: Spec, examples: Examples, features: Sequence[str], device: torch.device) -> "EncodedDataset":
        store, valid = examples.store, examples.held["valid"]
        if (rows := min(len(examples.train), len(valid))) < distributed.count():
            raise DataError(
                f"a split of {rows} rows is too short for {distributed.count()} ranks; run it without torchrun"
            )
        encoder = fit_encoder(spec, examples, features)
        some = examples.train.draw(20_000, np.random.default_rng(0))
        snapshot = snapshot_of(encoder, store, examples.dataset, Origin(), examples.activity)
        snapshot = replace(
            snapshot, origin=Origin.of(encoder, snapshot.with_vector_features(some.columns), store.newest)
        )
        return cls(examples, snapshot, Stream(encoder, examples.train, device, snapshot), valid, device)

    @cached_property
    def valid(self) -> Batch:
        return self.encode(self.valid_rows)

    @cached_property
    def valid_targets(self) -> Tensors:
        return targets_of(self.encoder, self.valid_rows)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator.of(self.valid_rows, self.spec)

    @property
    def dataset(self) -> Dataset:
        return self.examples.dataset

    @property
    def spec(self) -> Spec:
        return self.snapshot.spec

    @property
    def encoder(self) -> Encoder:
        return self.snapshot.encoder

    @cached_property
    def new_item_shares(self) -> torch.Tensor | None:
        return new_item_shares(self.encoder, self.valid) if is_replayed(self.spec) else None

    @property
    def steps_per_epoch(self) -> int:
        """The batch is that of all ranks together; by default, a power of two that is about 1/200 of the log."""
        rows = len(self.examples.train)
        size = self.spec.train.batch_size or self.batch_size or 2 ** min(max(round(math.log2(rows / 200)), 6), 12)
        return math.ceil(self.train.total / max(size, 2 * distributed.count()))

    def encode(self, log: Events) -> Batch:
        return encode_log(self.snapshot, log, self.device)
