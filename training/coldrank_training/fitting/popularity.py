"""The baseline that needs no model."""

import numpy as np

from coldrank.bundle.card import Quality
from coldrank.events.batch import Events
from coldrank.features.values import Array
from coldrank.spec import Spec
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog
from coldrank_training.metrics import Evaluator

_PRIOR_VIEWS = 20


def popularity(spec: Spec, train: StoredLog, log: Events) -> Quality:
    """Every item scores its click rate in the training rows, smoothed towards the overall rate."""
    rates: Array = np.full(len(log), train.clicks / len(train))
    if item_id := spec.data.item_id:
        counter = KeyCounts(2)
        for part in train.only([item_id]):
            counter.add(part.columns[item_id][:, 0], np.c_[part.labels > 0, np.ones(len(part), bool)])
        clicks, views = counter.read(log.columns[item_id][:, 0]).T
        rates = (clicks + _PRIOR_VIEWS * rates) / (views + _PRIOR_VIEWS)
    return Evaluator.of(log, spec)(rates / (rates + (1 - rates) / spec.data.negative_rate))
