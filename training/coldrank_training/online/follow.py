"""Feeding a learner: from the store for ever, or from a log file to its end."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from hashlib import sha256
from pathlib import Path

import numpy as np

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.events.exported import ExportNote
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import take
from coldrank.live.features import LiveFeatures
from coldrank.live.store import OutageError, Store
from coldrank.live.writer import Writer
from coldrank.s3 import S3OutageError
from coldrank_training.data.dataset import load_log
from coldrank_training.data.paths import find_files
from coldrank_training.online.learner import Learner

log = logging.getLogger("coldrank")
_POLL_SECONDS = 0.25
_RELEASE_SECONDS = 30
_S3_SECONDS = 5  # before S3 is tried again
_WRITE = 5000  # events


def follow(start: Callable[[], AbstractContextManager[Learner]], store: Store) -> None:
    """After an outage of the store or S3 it starts anew, since a learner may be half a round ahead of its checkpoint.

    Any other failure ends the process.
    """
    while True:
        try:
            with start() as learner:
                _rounds(learner)
        except (OutageError, S3OutageError) as error:
            log.error("Waiting to go on from the last checkpoint: %s", error)
            time.sleep(_S3_SECONDS if isinstance(error, S3OutageError) else 0)
        while not _takes_writers(store):
            time.sleep(_POLL_SECONDS)


def _takes_writers(store: Store) -> bool:
    try:
        with store.exclusive():
            return True
    except OutageError:
        return False


def _rounds(learner: Learner) -> None:
    released = 0.0
    while True:
        started = time.monotonic()
        if learner.round():
            time.sleep(0 if learner.is_behind() else max(started + learner.settings.every - time.monotonic(), 0))
            continue
        if started > released + _RELEASE_SECONDS:  # time passes, and pins change, with no feedback too
            learner.release()
            released = started
        time.sleep(_POLL_SECONDS)


class Feeder:
    """Writes events to the learner's store in the same way as `POST /feedback`."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._base = self._features = learner.features
        self._writer = Writer(learner.store, self.latest)

    def latest(self) -> LiveFeatures:
        if self._base is not self._learner.features:
            self._base = self._features = self._learner.features
        self._features = self._features.caught_up(self._learner.store)
        return self._features

    def send(self, events: Events) -> int:
        """Returns how many were new."""
        starts = range(0, len(events), _WRITE)
        parts = (events.take(slice(start, start + _WRITE)) for start in starts)
        return sum(self._writer.record(part, final=True).stored for part in parts)


def as_events(rows: Events) -> Events:
    """In order of time. Their ids come from the log's content, so a replay that is run again adds nothing twice."""
    digest = sha256()
    for array in (rows.labels, *([] if rows.times is None else [rows.times]), *rows.columns.values()):
        digest.update(array.tobytes())
    times = np.zeros(len(rows), np.int64) if rows.times is None else rows.times
    prefix = digest.hexdigest()[:16]
    events = rows.with_facts(id=[f"{prefix}:{row}" for row in range(len(rows))], time=times)
    return events.take(np.argsort(times, kind="stable"))


def replay(learner: Learner, pattern: str) -> None:
    """Rows no later than the end of the run's training log are left out, since the run has counted them."""
    snapshot, size = learner.features.snapshot, learner.settings.max_events
    # The writer joins the tables, with their live changes; here they only say which columns the file may lack.
    users, items = (
        Table(KeyIndex(t.index.keys[:0]), take(t.columns, slice(0))) for t in (snapshot.users, snapshot.items)
    )
    for file in find_files(Path(), pattern):
        if (note := ExportNote.of(file)) and note.store == learner.store.id:
            raise DataError(f"{file} was exported from --state, so its events would count twice. Leave out --log")
    rows = load_log(snapshot.spec, pattern, users, items)
    events = as_events(rows.take(rows.views))  # a candidate that was not shown is no impression
    if snapshot.origin.last_time is not None:
        new = events.take(events["time"] > snapshot.origin.last_time)
        if not len(new):
            raise DataError(f"{pattern}: no row is later than the run's training log, so there is nothing to learn")
        if len(new) < len(events):
            log.warning("Left out %d rows that are no later than the run's training log", len(events) - len(new))
        events = new
    feeder, stored = Feeder(learner), 0
    for start in range(0, len(events), size):
        stored += feeder.send(events.take(slice(start, start + size)))
        while learner.round(final=True):
            continue
    log.info("Replayed %d rows, of which %d were new", len(events), stored)
