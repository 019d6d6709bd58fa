"""A data set, encoded for one choice of features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from coldrank.bundle.assets import Assets
from coldrank.bundle.origin import Origin
from coldrank.errors import DeviceError, SpecError
from coldrank.features.encoder import Encoder
from coldrank.features.values import take
from coldrank.spec import Spec
from coldrank_export.staged import Batch, to_torch
from coldrank_training.data.log import Dataset, Log
from coldrank_training.data.timeline import with_past
from coldrank_training.fitting.vocabulary import fit_encoder
from coldrank_training.metrics import Judge
from coldrank_training.models import MODELS

_CHUNK = 65536


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise DeviceError("CUDA is not in use: torch finds no GPU, or was built without CUDA")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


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


def encode_log(encoder: Encoder, log: Log, device: torch.device) -> Batch:
    """`log` has its histories and counters."""
    starts = range(0, len(log), _CHUNK)
    parts = [encoder.encode(take(log.columns, slice(at, at + _CHUNK)), min(_CHUNK, len(log) - at)) for at in starts]
    return to_torch({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, device)


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    assets: Assets
    train: Batch  # each row with the histories and counters of its own moment
    labels: torch.Tensor
    valid: Batch  # with those of the end of training, as the server has them
    judge: Judge

    @classmethod
    def of(cls, spec: Spec, dataset: Dataset, features: Sequence[str], device: torch.device) -> "Problem":
        train, users, counts = with_past(spec, dataset.train, dataset.users)
        encoder = fit_encoder(spec, train, features)
        counts = {name: c for name, c in counts.items() if name in features}
        assets = Assets(encoder, users, dataset.items, counts, Origin.of(encoder, train.columns, train.times))
        return cls(
            dataset,
            assets,
            encode_log(encoder, train, device),
            torch.from_numpy(train.labels).to(device),
            encode_log(encoder, Log(assets.completed(dataset.valid.columns), dataset.valid.labels), device),
            Judge.of(dataset.valid, spec),
        )

    @property
    def spec(self) -> Spec:
        return self.assets.spec

    @property
    def encoder(self) -> Encoder:
        return self.assets.encoder

    @property
    def device(self) -> torch.device:
        return self.labels.device

    def encoded(self, log: Log) -> Batch:
        """Held-out rows, as the server would see them."""
        return encode_log(self.encoder, Log(self.assets.completed(log.columns), log.labels), self.device)
