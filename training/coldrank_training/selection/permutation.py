"""Permutation importance, which needs no gate and so can check one."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from coldrank.heads import main_scores
from coldrank_export.staged import Batch
from coldrank_training.fitting.encoded import rows_of
from coldrank_training.fitting.fit import logits_of
from coldrank_training.metrics import Evaluator
from coldrank_training.models.embeddings import Fields
from coldrank_training.models.network import Network


def permutation_importance(model: Network, x: Batch, evaluator: Evaluator, most_rows: int = 8192) -> dict[str, float]:
    """The rise in the main label's logloss when one feature's embedding comes from another row. Highest first.

    A cross is a feature of its own here: it stays intact when a column that it reads is permuted.
    """
    shown = torch.from_numpy(np.flatnonzero(evaluator.weights))
    rows = shown[torch.randperm(len(shown), generator=torch.Generator().manual_seed(0))[:most_rows]]
    x, labels = rows_of(x, rows.to(x["user_ids"].device)), torch.tensor(evaluator.labels)[rows]
    # Where negatives were sampled, these turn a true probability into that of a sampled row being a positive.
    shifts = torch.tensor(-np.log(evaluator.negative_rate), dtype=torch.float32).expand(len(evaluator.labels))[rows]
    groups = [module for module in model.modules() if isinstance(module, Fields)]

    def loss() -> float:
        logits = torch.tensor(main_scores(logits_of(lambda some: model.calibrated(model(some)), x)))
        return float(functional.binary_cross_entropy_with_logits(logits + shifts, labels))

    def permuted(part: str, at: int) -> float:
        def hook(module: object, inputs: object, fields: Tensor) -> Tensor:
            return torch.cat([fields[:, :at], fields[:, at : at + 1].roll(1, dims=0), fields[:, at + 1 :]], dim=1)

        with ExitStack() as hooks:
            for group in groups:
                hooks.enter_context(group.get_submodule(part).register_forward_hook(hook))
            return loss()

    parts = zip(("users", "items", "crosses"), groups[0].counts, strict=True)
    places = [(part, at) for part, count in parts for at in range(count)]
    intact = loss()
    rises = {name: permuted(*place) - intact for name, place in zip(groups[0].names, places, strict=True) if name}
    return dict(sorted(rises.items(), key=lambda entry: -entry[1]))
