"""Rounds of online learning: read ripe events, learn most of them, judge on the rest, publish, and checkpoint."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.folder import Folder
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import DataError, ExportError, StoreError
from coldrank.events.batch import Events
from coldrank.features.values import Array
from coldrank.live import checkpoints
from coldrank.live.event_log import events_between
from coldrank.live.features import LiveFeatures
from coldrank.live.store import Batch, Store
from coldrank_export.writer import Holdout, code_digits, write_bundle
from coldrank_training.metrics import Evaluator
from coldrank_training.online import gate
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from coldrank_training.online.state import LearnerState, Record
from coldrank_training.run import RUN, Run

log = logging.getLogger("coldrank")
_MOST_HELD = 5000


@contextmanager
def learning(run: Path, store: Store, registry: ModelRegistry, settings: Settings) -> Iterator["Learner"]:
    """The one learner of a MODELS folder."""
    try:
        lock = FileLock(registry.path / ".learner.lock").acquire(blocking=False)
    except Timeout as error:
        raise StoreError(f"another `coldrank learn` is writing to {registry.path}") from error
    with lock:
        yield Learner(run, store, registry, settings)


class Learner:
    """A round changes nothing on disk but by publishing and then checkpointing, so after a kill it is simply redone."""

    def __init__(self, path: Path, store: Store, registry: ModelRegistry, settings: Settings) -> None:
        self.store, self.registry, self.settings = store, registry, settings
        run, folder = Run.load(path), Folder(path, RUN, verify=False)
        self._sample, self._home, self._name = run.sample, registry.path / ".learner", f"{folder.id}-{store.id}"
        saved, rate = LearnerState.latest(self._home, self._name), settings.learning_rate
        if saved is None:
            self.online_model, saved = OnlineModel.of(run, rate), LearnerState(run.snapshot, {}, Record())
        else:
            self.online_model = OnlineModel(run.summary.model, saved.snapshot.encoder, saved.model, rate)
        self._seen = saved.record.seen
        if self._seen > store.head():
            raise StoreError(
                f"{self._home} is ahead of --state, which must be an earlier copy; use a new MODELS folder"
            )
        features = LiveFeatures.of(saved.snapshot, code_digits(run.snapshot.spec, run.sample), store)
        self.features = checkpoints.restore(features, store, with_counts=False)
        if registry.current() is None:
            self._publish(run.export(self._home / "candidate", settings.precision))
        log.info("Learning from position %d", self.features.position)

    def _ripe(self, after: int, before: float) -> Iterator[Batch]:
        for batch in self.store.batches(after):
            if batch.arrived > before:
                return
            yield batch

    def is_behind(self) -> bool:
        """Whether more than a round's worth of writes is unread. What the served version lacks does not count."""
        return self.store.head() - self._seen > self.settings.max_events

    def round(self, least: int | None = None) -> bool:
        """One round, if at least `least` new events have waited out the label window."""
        settings = self.settings
        with self.store.exclusive():  # so every click that arrived before this moment has been stored
            before = time.time() - settings.label_window
        end, fresh = self._seen, 0
        for batch in self._ripe(self._seen, before):
            end, fresh = batch.end, fresh + batch.size
            if fresh >= settings.max_events:
                break
        if fresh < min(least or settings.min_events, settings.max_events):
            return False
        position = self.features.position
        features = self.features.with_rows(self.store.changed(position)[1])
        events = features.news(events_between(self.store, position, end))
        if len(events):
            self._learn(features, events, end)
        else:
            self.features = features.merged(self.store, end)
        self._seen = end
        LearnerState(self.features.snapshot, self.online_model.state(), Record(seen=end)).save(self._home, self._name)
        self.release()
        return True

    def _learn(self, features: LiveFeatures, events: Events, end: int) -> None:
        """The newest quarter of the impressions is held out for the gate, and learned in the next round."""
        events = events.with_columns(events.columns | features.with_events(events)[0])
        views, delays = events.views, self._delays(events)
        shown = np.flatnonzero(views)
        rows = shown[len(shown) - min(len(shown) // 4, _MOST_HELD) :]
        cut = int(rows[0]) if len(rows) else len(events)
        in_time = delays <= self.settings.label_window
        examples = events.with_facts(label=in_time | ~views).take(np.flatnonzero((views | ~in_time)[:cut]))
        scores = self.online_model.learn(examples, features.position)
        if not np.isfinite(scores).all():
            raise DataError("online learning diverged; start it again with a smaller --learning-rate")

        position = int(events["position"][cut]) - 1 if cut < len(events) else end
        _, features = features.with_events(events.take(slice(cut)))
        features = replace(features, snapshot=replace(features.snapshot, encoder=self.online_model.encoder))
        self.features = features.merged(self.store, position)
        losses = Evaluator(examples.labels, None).losses(scores)[examples.views]
        fields = {"position": position, "events": cut, "logloss": float(losses.mean()) if len(losses) else None}
        log.info("Learned", extra={"fields": fields})
        if len(rows):
            self._offer(events.take(rows).with_facts(label=np.isfinite(delays[rows])))

    def _delays(self, events: Events) -> Array:
        """Seconds from each event's impression to its click, as far as it is known by now, or infinity."""
        ids = events["id"].tolist()
        seen = self.store.seen_events(ids)
        later = [seen[name].delay if name in seen else None for name in ids]
        return np.where(events["label"], events["delay"], [np.inf if d is None else d for d in later])

    def _offer(self, held: Events) -> None:
        online_model, snapshot, verdict = self.online_model, self.features.snapshot, gate.Verdict(None)
        if current := self.registry.current():
            scores = online_model.score(held)
            verdict = gate.compare(snapshot.spec, held, scores, current[1], self.store)
        sides = (("candidate", verdict.candidate), ("current", verdict.current))
        fields = {name: quality.model_dump() for name, quality in sides if quality}
        if verdict.objection:
            log.warning("Not published: %s", verdict.objection, extra={"fields": fields})
            return
        holdouts = (
            {"valid": Holdout(held.columns, len(held), gate.evaluator_of(snapshot.spec, held))} if current else {}
        )
        path, precision = self._home / "candidate", self.settings.precision
        try:
            bundle = write_bundle(
                path, online_model.kind, online_model.average, snapshot, self._sample, holdouts, precision
            )
        except ExportError as error:
            log.error("Not published: %s", error, extra={"fields": fields})
        else:
            self._publish(bundle, **fields)

    def _publish(self, bundle: Bundle, **fields: object) -> None:
        number = self.registry.publish(bundle.folder.path, keep=self.settings.keep, move=True)
        log.info("Published version %d, model %s", number, bundle.version, extra={"fields": fields})

    def release(self) -> None:
        """Let the store expire what neither this learner nor the served version needs any more."""
        current = self.registry.current()
        served = current[1].snapshot.origin.position_in(self.store.id) if current else 0
        expiry = time.time() - 3600 * self.settings.keep_hours
        oldest = next(self.store.batches(checkpoints.position_of(self.features.snapshot, self.store) or 0), None)
        if oldest and oldest.arrived < expiry:  # an earlier version, once rolled back to, has to count these too
            checkpoints.save(self.features, self.store)
        self.store.release(self._seen, min(served, self.features.position), expiry)
