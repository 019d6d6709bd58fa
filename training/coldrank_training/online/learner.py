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
from coldrank.events.batch import Events as Rows
from coldrank.features.values import Array, take
from coldrank.live.events import Events
from coldrank.live.features import LiveFeatures
from coldrank.live.store import Batch, Store
from coldrank_export.writer import Holdout, code_digits, write_bundle
from coldrank_training.metrics import Evaluator
from coldrank_training.online import gate
from coldrank_training.online.checkpoint import Checkpoint
from coldrank_training.online.moments import counters_at_arrival, last_tie
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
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
        self._sample, self._home, self._lineage = run.sample, registry.path / ".learner", f"{folder.id}-{store.id}"
        saved = Checkpoint.latest(self._home, self._lineage)
        if saved is None:
            self.online_model, saved = (
                OnlineModel.of(run, settings.learning_rate),
                Checkpoint(run.snapshot, {}, None, 0),
            )
        else:
            self.online_model = OnlineModel(
                run.summary.model, saved.snapshot.encoder, saved.online_model, settings.learning_rate
            )
        if saved.seen > store.head():
            raise StoreError(
                f"{self._home} is ahead of --state, which must be an earlier copy; use a new MODELS folder"
            )
        self.overlay = LiveFeatures.of(saved.snapshot, code_digits(run.snapshot.spec, run.sample), store)
        self._tie, self._seen = saved.tie, saved.seen
        if registry.current() is None:
            self._publish(run.export(self._home / "candidate", settings.precision))
        log.info("Learning from position %d", self.overlay.position)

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
        position, parts = self.overlay.position, []
        for batch in self.store.batches(position):
            parts.append(Events.after(position, batch))
            if batch.end >= end:
                break
        overlay = self.overlay.with_rows(self.store.changed(position)[1])
        events = overlay.news(parts)
        if len(events):
            self._study(overlay, events, end)
        else:
            self.overlay = overlay.baked(self.store, end)
        self._seen = end
        Checkpoint(self.overlay.snapshot, self.online_model.state(), self._tie, end).save(self._home, self._lineage)
        self.release()
        return True

    def _study(self, overlay: LiveFeatures, events: Events, end: int) -> None:
        """The newest quarter of the impressions is held out for the gate, and learned in the next round."""
        columns = events.columns | counters_at_arrival(overlay, self._tie, events)
        views, delays = events.facts["view"], self._delays(events)
        shown = np.flatnonzero(views)
        rows = shown[len(shown) - min(len(shown) // 4, _MOST_HELD) :]
        cut = int(rows[0]) if len(rows) else len(events)
        in_time = delays <= self.settings.label_window
        wanted = np.flatnonzero((views | ~in_time)[:cut])
        examples = Rows.of(columns, in_time | ~views, view=views).take(wanted)
        scores = self.online_model.learn(examples, overlay.position)
        if not np.isfinite(scores).all():
            raise DataError("online learning diverged; start it again with a smaller --learning-rate")

        learned = events.take(slice(cut))
        self._tie = last_tie(self._tie, learned) if overlay.totals else None
        position = int(events.facts["position"][cut]) - 1 if cut < len(events) else end
        baked = overlay.with_events([learned]).baked(self.store, position)
        self.overlay = replace(baked, snapshot=replace(baked.snapshot, encoder=self.online_model.encoder))
        losses = Evaluator(examples.labels, None).losses(scores)[examples.views]
        fields = {"position": position, "events": cut, "logloss": float(losses.mean()) if len(losses) else None}
        log.info("Learned", extra={"fields": fields})

        held = Events(events.ids[rows], events.facts[rows], take(columns, rows))
        held.facts["click"] = np.isfinite(delays[rows])
        if len(held):
            self._offer(held)

    def _delays(self, events: Events) -> Array:
        """Seconds from each event's impression to its click, as far as it is known by now, or infinity."""
        seen = self.store.seen_events(events.ids.tolist())
        later = [seen[name].delay if name in seen else None for name in events.ids]
        return np.where(events.facts["click"], events.facts["delay"], [np.inf if d is None else d for d in later])

    def _offer(self, held: Events) -> None:
        online_model, snapshot, verdict = self.online_model, self.overlay.snapshot, gate.Verdict(None)
        if current := self.registry.current():
            scores = online_model.score(Rows.of(held.columns, held.facts["click"]))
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
        self.store.release(
            self._seen, min(served, self.overlay.position), time.time() - 3600 * self.settings.keep_hours
        )
