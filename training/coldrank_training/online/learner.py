"""Rounds of online learning: read ripe events, learn most of them, judge on the rest, publish, and checkpoint."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.folder import Folder
from coldrank.bundle.registry import ModelRegistry, Rollback
from coldrank.errors import DataError, ExportError, StateError, StoreError
from coldrank.events.batch import Events
from coldrank.features.values import Array, take
from coldrank.live import checkpoints
from coldrank.live.delays import Feed
from coldrank.live.event_log import events_between, follows, last_deletion
from coldrank.live.features import LiveFeatures
from coldrank.live.retention import HEARTBEAT_SECONDS, dropped, note_learner
from coldrank.live.settling import is_unripe, may_owe_clicks, settle, window_of
from coldrank.live.store import Batch, Store
from coldrank_export.writer import Holdout, code_digits, write_bundle
from coldrank_training.metrics import Evaluator
from coldrank_training.online import gate, influence, ownership
from coldrank_training.online.examples import Division, divide, divide_lagging, lags
from coldrank_training.online.forgetting import without_counts, without_deleted_items, without_embeddings
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.published import PublishedWeights
from coldrank_training.online.settings import Settings
from coldrank_training.online.staleness import LaggingStore
from coldrank_training.online.state import LearnerState, Record
from coldrank_training.run import RUN, Run

log = logging.getLogger("coldrank")


@contextmanager
def learning(run: Path, store: Store, registry: ModelRegistry, settings: Settings) -> Iterator["Learner"]:
    """The one learner of a MODELS folder."""
    try:
        lock = FileLock(registry.path / ".learner.lock").acquire(blocking=False)
    except Timeout as error:
        raise StoreError(f"another `coldrank learn` is writing to {registry.path}") from error
    with lock:
        learner, stop = Learner(run, store, registry, settings), threading.Event()

        def beat() -> None:
            """So that a server at its limit waits for this learner, however long a round takes."""
            while not stop.wait(HEARTBEAT_SECONDS):
                with suppress(StateError):
                    note_learner(store, learner.features.position)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield learner
        finally:
            stop.set()


class Learner:
    """A round changes nothing on disk but by publishing and then checkpointing, so after a kill it is simply redone."""

    def __init__(self, path: Path, store: Store, registry: ModelRegistry, settings: Settings) -> None:
        self.store, self.registry, self.settings = store, registry, settings
        run, folder = Run.load(path), Folder(path, RUN, verify=False)
        self._run = run
        self._home, self._name = registry.path / ".learner", f"{folder.id}-{store.id}"
        self._published = PublishedWeights(registry, self._name)
        saved, rate = LearnerState.latest(self._home, self._name), settings.learning_rate
        if saved is None:
            self.online_model, saved = OnlineModel.of(run, rate), LearnerState(run.snapshot, {}, Record())
        else:
            self.online_model = OnlineModel(run.summary.model, saved.snapshot.encoder, saved.model, rate)
        self._record, self._recent_users, self._is_waiting = saved.record, saved.recent_users, False
        self._owners = saved.counter_owners
        self._lagging: LaggingStore | None = None
        if self._record.seen > store.head() or not follows(saved.snapshot.origin, store):
            raise StoreError(
                f"{self._home} is ahead of --state, which must be an earlier copy; use a new MODELS folder"
            )
        if saved.snapshot.attributes.lacks_writes:  # a checkpoint of format 1 or 2 does not list the ids
            saved = replace(saved, snapshot=replace(saved.snapshot, attributes=run.snapshot.attributes))
        features = LiveFeatures.of(saved.snapshot, code_digits(run.snapshot.spec, run.sample), store)
        self.features = checkpoints.restore(features, store, with_counts=False)
        note_learner(store, self.features.position)
        if registry.current() is None:
            self._publish(run.export(self._home / "candidate", settings.precision))
        log.info("Learning from position %d", self.features.position)

    def _save(self, **changes: object) -> None:
        self._record = self._record.model_copy(update=changes)
        snapshot, model = self.features.snapshot, self.online_model.state()
        LearnerState(snapshot, model, self._record, self._recent_users, self._owners).save(self._home, self._name)

    def _with_new_rows(self) -> LiveFeatures:
        return self.features.with_rows(*self.store.changed(max(self.features.position, self.features.rows_to)))

    def _use(self, model: OnlineModel, features: LiveFeatures, position: int) -> None:
        features = replace(features, snapshot=replace(features.snapshot, encoder=model.encoder))
        self.online_model, self.features = model, features.merged(self.store, position)

    def _new_rollback(self) -> Rollback | None:
        rollback = self.registry.last_rollback()
        return rollback if rollback and rollback.id != self._record.rollback else None

    def _follow_changes(self) -> None:
        """What can happen between rounds, other than feedback: a rollback, a deleted user, or events being dropped."""
        if rollback := self._new_rollback():
            model = self._published.model_at(rollback.to, self._run, self.settings.learning_rate)
            self._use(model, self.features, self.features.position)
            self._forget(self.features.snapshot.deleted_users())
            self._save(rollback=rollback.id)
            log.warning("Version %d was rolled back to, so what was learned after it is given up", rollback.to)
        if (position := last_deletion(self.store)) > self._record.erased:
            before, features = self.features.snapshot, self._with_new_rows()
            users = features.snapshot.deleted_users()
            users = users[features.snapshot.deleted_at(users) > self._record.erased]
            self._use(self.online_model, features, features.position)
            self._forget(np.r_[users, before.aliases(users)])
            self._save(erased=position)
        if (position := dropped(self.store)) > self.features.position:
            features = checkpoints.restore(self._with_new_rows(), self.store)
            self._owners = ownership.united(self._owners, checkpoints.owners(features.snapshot, self.store))
            position, self._lagging = max(position, features.counted_to), None
            self._use(self.online_model, features, position)
            self._save(seen=max(position, self._record.seen))
            log.warning("Events were dropped while no learner was running; going on from position %d", position)

    def _forget(self, users: Array) -> None:
        recent, (encoder, state) = self._recent_users, without_embeddings(self.online_model, users, self._run)
        self.online_model = OnlineModel(self.online_model.kind, encoder, state, self.settings.learning_rate)
        snapshot = without_counts(self.features.snapshot, users, self._owners, self._run)
        self.features = replace(self.features, snapshot=replace(snapshot, encoder=encoder))
        self._owners = ownership.without_users(self._owners, users)
        self._recent_users = take(recent, ~np.isin(recent["users"], users)) if recent else recent

    def _ripe(self, after: int, before: float) -> Iterator[Batch]:
        for batch in self.store.batches(after):
            if batch.arrived > before:
                return
            yield batch

    def is_behind(self) -> bool:
        """Whether more than a round's worth of writes is unread. What the served version lacks does not count."""
        return self.store.head() - self._record.seen > self.settings.max_events

    def round(self, *, final: bool = False) -> bool:
        """One round, if enough new events have mature labels. With `final` labels, one event is enough."""
        settings = self.settings
        self._follow_changes()
        while settle(self.store, self._with_new_rows):
            continue
        with self.store.exclusive():  # so every click that arrived before this moment has been stored
            now, feed = time.time(), Feed.of(self.store)
        was_waiting, self._is_waiting = self._is_waiting, not final and is_unripe(feed, self.features.snapshot)
        if self._is_waiting:
            if not was_waiting:
                log.warning("The feed seems to owe clicks, so learning waits until they have come, or for 24 hours")
            return False
        end, fresh = self._record.seen, 0
        for batch in self._ripe(end, now - (settings.label_window if self.features.snapshot.spec.data.label else 0)):
            end, fresh = batch.end, fresh + batch.size
            if fresh >= settings.max_events:
                break
        least = 1 if final else min(settings.min_events, settings.max_events)
        if fresh < least:
            return False
        features = self._with_new_rows()
        events = features.news(events_between(self.store, features.position, end))
        if len(events) >= least or (len(events) and fresh >= settings.max_events):
            self._learn(features, events, end)
        elif not len(events):
            self._use(self.online_model, features, end)
        self._save(seen=end)
        self.release()
        return True

    def _learn(self, features: LiveFeatures, events: Events, end: int) -> None:
        cut, examples, held_out = self._divided(features, events)
        scores = self.online_model.learn(examples, features.position)
        if not np.isfinite(scores).all():
            raise DataError("online learning diverged; start it again with a smaller --learning-rate")

        position = int(events["position"][cut]) - 1 if cut < len(events) else end
        self._use(self.online_model, features.with_events(events.take(slice(cut)))[1], position)
        encoder = self.online_model.encoder
        counted = ownership.owners_in(encoder, ownership.personal_counters(encoder), take(events.columns, slice(cut)))
        self._owners = ownership.united(self._owners, counted)
        losses = Evaluator(examples.labels, None).losses(scores)[examples.views & (examples.chances is None)]
        fields = {"position": position, "events": cut, "logloss": float(losses.mean()) if len(losses) else None}
        log.info("Learned", extra={"fields": fields})
        if len(held_out):
            self._offer(held_out)

    def _divided(self, features: LiveFeatures, events: Events) -> Division:
        admitted = self._admitted(events)
        if not lags(features.snapshot.encoder):
            return divide(features, events, admitted, self.store, self.settings.label_window)
        lagging, window = self._lagging or LaggingStore(features), window_of(Feed.of(self.store), features.snapshot)
        division, self._lagging = divide_lagging(features, events, admitted, self.store, lagging, window)
        return division

    def _admitted(self, events: Events) -> Array:
        if not (user_id := self.features.snapshot.spec.data.user_id):
            return np.ones(len(events), bool)
        users = events.columns[user_id][:, 0]
        self._recent_users = influence.with_events(self._recent_users, users[events.views])
        return influence.admitted(self._recent_users, events, users)

    def _offer(self, held: Events) -> None:
        online_model, snapshot = self.online_model, self.features.snapshot
        verdict = gate.Verdict(None, self._record.evidence)
        if current := self.registry.current():
            level = gate.frozen_level(self._run, held) if may_owe_clicks(Feed.of(self.store), snapshot) else 0
            scores = online_model.score(held)
            verdict = gate.compare(snapshot.spec, held, scores, current[1], self.store, verdict.evidence, level)
            self._record = self._record.model_copy(update={"evidence": verdict.evidence})
        sides = (("candidate", verdict.candidate), ("current", verdict.current))
        fields = {name: quality.model_dump() for name, quality in sides if quality}
        if verdict.objection:
            log.info("Not published: %s", verdict.objection, extra={"fields": fields})
            return
        holdouts = (
            {"valid": Holdout(held.columns, len(held), gate.evaluator_of(snapshot.spec, held))} if current else {}
        )
        path, precision = self._home / "candidate", self.settings.precision
        try:
            bundle = write_bundle(
                path,
                online_model.kind,
                online_model.lifted(verdict.lift),
                snapshot,
                without_deleted_items(self._run.sample, snapshot),
                holdouts,
                precision,
            )
        except ExportError as error:
            log.error("Not published: %s", error, extra={"fields": fields})
        else:
            if not self._new_rollback():  # which would mean that these weights have just been given up
                self._published.save(self._publish(bundle, **fields), bundle.version, online_model)

    def _publish(self, bundle: Bundle, **fields: object) -> int:
        number = self.registry.publish(bundle.folder.path, keep=self.settings.keep, move=True)
        log.info("Published version %d, model %s", number, bundle.version, extra={"fields": fields})
        return number

    def release(self) -> None:
        """Let the store expire what neither this learner nor the served version needs any more."""
        current = self.registry.current()
        served = current[1].snapshot.origin.position_in(self.store.id) if current else 0
        expiry = time.time() - 3600 * self.settings.keep_hours
        oldest = next(self.store.batches(checkpoints.position_of(self.features.snapshot, self.store) or 0), None)
        # An earlier version, once rolled back to, has to count these too.
        if oldest and oldest.arrived < expiry and not checkpoints.save(self.features, self.store):
            expiry = 0
        needed_from = min(self.features.position, Feed.of(self.store).settled_to(self.features.position))
        note_learner(self.store, self.features.position)
        self.store.release(self._record.seen, min(served, needed_from), expiry)
