"""The baseline that a run is compared with."""

import numpy as np

from coldrank.bundle.activity import Activity
from coldrank.bundle.card import Quality
from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.spec import Spec
from coldrank_training.evaluation.popularity import click_rates, recent_clicks
from coldrank_training.metrics import Evaluator


def popularity(spec: Spec, activity: Activity, log: Events) -> Quality:
    """Every item scores its smoothed click rate in the training rows, or in a log of positives its share of late."""
    if spec.data.label:
        return Evaluator.of(log, spec)(click_rates(spec, activity, log))
    distinct, places = np.unique(log.columns[spec.data.item_id or ""][:, 0], return_inverse=True)
    recent = recent_clicks(activity, KeyIndex(distinct))
    return Evaluator.of(log, spec)(recent[places] / max(recent.sum(), 1))
