"""What a model is taught about each row: its labels, its position, and the score of the ranker."""

import numpy as np
from scipy.special import expit, logit

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder, Tensors
from coldrank.features.state import RankerScale
from coldrank.features.values import Array
from coldrank.heads import LabelScale
from coldrank.spec import Spec
from coldrank_training.fitting.calibrate import platt
from coldrank_training.models.network import POSITIONS

_OWN_BUCKETS = 32  # positions below this have a bucket each, and higher ones share four per doubling
_PRIOR_ROWS = 50  # that a position's click rate is smoothed with
_EXTREME = 0.001  # of a numeric label's values at each end, which are learned as if they were less extreme
_MOST_WEIGHT = 100.0
_RARITY_POWER = 0.25  # a rare label has small gradients, and unweighted would still be learning when the others peak


def targets_of(encoder: Encoder, events: Events) -> Tensors:
    """32-bit tensors with a row per event.

    `label` [n, heads] has each label as a share. Where they apply, `position` has the position's bucket, `teacher` the
    ranker's score as a probability or NaN, `shown` whether the row was, and `offset` what turns the logit of a true
    probability into that of a drawn row being a positive.
    """
    shares = [events.labels]
    for head in encoder.heads[1:]:
        low = head.scale.low * (1 if head.after is None else shares[head.after])
        shares.append(np.clip((events.columns[head.name][:, 0] - low) / head.scale.span, 0, 1))
    tensors = {"label": np.stack(shares, axis=1).astype(np.float32)}
    if position := encoder.spec.data.position:
        tensors["position"] = position_buckets(events.columns[position])
    if (ranker := encoder.statistics.ranker) and events.teacher is not None:
        probabilities = expit(_as_logits(events.teacher, ranker.is_probability) * ranker.scale + ranker.shift)
        tensors["teacher"] = probabilities.astype(np.float32)[:, None]
        tensors["shown"] = events.views.astype(np.float32)[:, None]
    if events.chances is not None:
        tensors["offset"] = -np.log(events.chances)[:, None]
    return tensors


def position_buckets(positions: Array) -> Array:
    """int32, of the same shape. A missing or negative position gets the last bucket."""
    far = _OWN_BUCKETS + 4 * np.log2(np.fmax(positions, _OWN_BUCKETS) / _OWN_BUCKETS)
    buckets = np.minimum(np.where(positions < _OWN_BUCKETS, positions, far), POSITIONS - 2)
    return np.where(positions >= 0, buckets, POSITIONS - 1).astype(np.int32)


def position_effects(spec: Spec, rows: Events) -> tuple[float, ...]:
    """Per bucket, how far its click rate is from the overall one, in logits. Training starts from these."""
    if not spec.data.position:
        return ()
    buckets, clicks = position_buckets(rows.columns[spec.data.position][rows.views, 0]), rows.labels[rows.views]
    overall = (clicks.sum() + 1) / (len(clicks) + 2)
    hits, views = np.bincount(buckets, clicks, POSITIONS), np.bincount(buckets, minlength=POSITIONS)
    return tuple((logit((hits + _PRIOR_ROWS * overall) / (views + _PRIOR_ROWS)) - logit(overall)).tolist())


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


def _as_logits(scores: Array, are_probabilities: bool) -> Array:
    scores = scores.astype(np.float64)
    return np.asarray(logit(np.clip(scores, 1e-7, 1 - 1e-7))) if are_probabilities else scores


def ranker_scale(spec: Spec, rows: Events) -> RankerScale | None:
    """A ranker's scores may be on any scale, so they are calibrated on the clicks of the rows that were shown."""
    if rows.teacher is None:
        return None
    scored = ~np.isnan(rows.teacher)
    is_probability = bool(((rows.teacher[scored] >= 0) & (rows.teacher[scored] <= 1)).all())
    known = rows.take(scored & rows.views)
    logits = _as_logits(known["teacher"], is_probability)
    if not len(known) or not np.ptp(known.labels):
        raise DataError(
            f"column {spec.train.teacher_column!r}: needs a score on rows that were clicked and on rows that were "
            "shown and not clicked, to tell what its scores mean. Log it for those too, or leave out "
            "train.teacher_column"
        )
    centre, spread = (0.0, 1.0) if is_probability else (float(logits.mean()), float(logits.std()) or 1.0)
    scale, shift = platt((logits - centre) / spread, known.labels)
    return RankerScale(is_probability=is_probability, scale=scale / spread, shift=shift - scale * centre / spread)
