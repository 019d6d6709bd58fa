"""The baseline that a run is compared with."""

from coldrank.bundle.card import Quality
from coldrank.events.batch import Events
from coldrank.spec import Spec
from coldrank_training.data.log import StoredLog
from coldrank_training.evaluation.popularity import activity_of, click_rates
from coldrank_training.metrics import Evaluator


def popularity(spec: Spec, train: StoredLog, log: Events) -> Quality:
    """Every item scores its click rate in the training rows, smoothed towards the overall rate."""
    return Evaluator.of(log, spec)(click_rates(spec, activity_of(spec, train), log))
