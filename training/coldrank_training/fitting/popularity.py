"""The baseline that needs no model."""

import numpy as np

from coldrank.bundle.card import Quality
from coldrank.features.values import Array
from coldrank.spec import Spec
from coldrank_training.data.log import Log
from coldrank_training.data.timeline import running_counts
from coldrank_training.metrics import Judge

_PRIOR_VIEWS = 20


def popularity(spec: Spec, train: Log, log: Log) -> Quality:
    """Every item scores its click rate in the training rows, smoothed towards the overall rate."""
    rates: Array = np.full(len(log), train.labels.mean(), np.float64)
    if item_id := spec.data.item_id:
        _, counts = running_counts(train.columns[item_id], train.labels, np.zeros(len(train), np.int8))
        clicks, views = counts.read(log.columns[item_id]).T
        rates = (clicks + _PRIOR_VIEWS * rates) / (views + _PRIOR_VIEWS)
    return Judge.of(log, spec)(rates / (rates + (1 - rates) / spec.data.negative_rate))
