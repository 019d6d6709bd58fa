"""What a model is taught about each row: its labels, its position, and the score of the ranker."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder, Tensors
from coldrank.features.values import Array
from coldrank.heads import Head, LabelScale
from coldrank.spec import Spec
from coldrank_training.fitting.positions import position_buckets

_EXTREME = 0.001  # of a numeric label's values at each end, which are learned as if they were less extreme
_MOST_WEIGHT = 100.0
_RARITY_POWER = 0.25  # a rare label has small gradients, and unweighted would still be learning when the others peak


def targets_of(encoder: Encoder, events: Events) -> Tensors:
    """32-bit tensors with a row per event.

    `label` [n, heads] has each label as a share. Where they apply, `position` has the position's bucket, `teacher` the
    ranker's score as a probability or NaN, `shown` whether the row was, and `offset` what turns the logit of a true
    probability into that of a drawn row being a positive.
    """
    tensors = {"label": shares_of(encoder.heads, events)}
    if position := encoder.spec.data.position:
        tensors["position"] = position_buckets(events.columns[position])
    if (ranker := encoder.statistics.ranker) and events.teacher is not None:
        probabilities = expit(ranker.logits_of(events.teacher))
        tensors["teacher"] = probabilities.astype(np.float32)[:, None]
        tensors["shown"] = events.views.astype(np.float32)[:, None]
    if events.chances is not None:
        tensors["offset"] = -np.log(events.chances)[:, None]
    return tensors


def shares_of(heads: Sequence[Head], events: Events) -> Array:
    """float32 [n, heads]: each label as a share of its range."""
    shares = [events.labels]
    for head in heads[1:]:
        low = head.scale.low * (1 if head.after is None else shares[head.after])
        shares.append(np.clip((events.columns[head.name][:, 0] - low) / head.scale.span, 0, 1))
    return np.stack(shares, axis=1).astype(np.float32)


def label_scales(spec: Spec, rows: Events) -> dict[str, LabelScale]:
    """Of each label after the first, from a sample of the training rows."""
    data, scales = spec.data, {}
    rows = rows.take(rows.views)
    values = {data.label: rows.labels} | {name: rows.columns[name][:, 0] for name in data.further_labels}
    for name, objective in data.further_labels.items():
        own = values[name].astype(np.float64)
        own = own[values[objective.after] > 0] if objective.after else own
        low, high, weight = 0.0, 1.0, 1.0
        if objective.kind == "number" and own.any():
            low, high = np.quantile(own[own != 0], [_EXTREME, 1 - _EXTREME]).tolist()
            low, high = min(low, 0), max(high, 0)
        shares = np.clip((own - low) / (high - low), 0, 1)
        share = float((shares.sum() + 0.01) / (len(shares) + 0.02))
        if objective.kind == "number" and own.any():
            weight = min(share * (1 - share) / max(float(shares.var()), 1e-12), _MOST_WEIGHT)
        elif 0 < (variance := float(values[name].var())) < rows.labels.var():
            weight = min((float(rows.labels.var()) / variance) ** _RARITY_POWER, _MOST_WEIGHT)
        scales[name] = LabelScale(low=low, span=high - low, share=share, weight=weight)
    return scales
