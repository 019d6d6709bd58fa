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
from coldrank.bundle.delta import Base, Delta
from coldrank.bundle.folder import Folder
from coldrank.bundle.registry import ModelRegistry, Rollback
from coldrank.errors import DataError, ExportError, StateError, StoreError
from coldrank.events.batch import Events
from coldrank.features.values import Array, Columns, take
from coldrank.heads import main_scores
from coldrank.live import checkpoints
from coldrank.live.delays import Feed
from coldrank.live.event_log import events_between, follows, last_deletion
from coldrank.live.features import LiveFeatures
from coldrank.live.retention import HEARTBEAT_SECONDS, dropped, note_learner
from coldrank.live.settling import is_unripe, may_owe_clicks, settle
from coldrank.live.store import Batch, Store
from coldrank_export.delta import write_delta
from coldrank_export.writer import Holdout, code_digits, write_bundle
from coldrank_training.checkpoint import Checkpoint
from coldrank_training.metrics import Evaluator
from coldrank_training.online import gate, influence, ownership
from coldrank_training.online.examples import Division, divide, divide_lagging, lags
from coldrank_training.online.forgetting import without_counts, without_deleted_items, without_embeddings
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.ownership import OwnerNotes
from coldrank_training.online.published import OpenVersions, PublishedWeights
from coldrank_training.online.remembered import Remembered
from coldrank_training.online.settings import Settings
from coldrank_training.online.staleness import LaggingStore
from coldrank_training.online.state import FullCheckpoint, LearnerState, Record
from coldrank_training.run import RUN, Run

log = logging.getLogger("coldrank")


@contextmanager
def learning(run: Path, store: Store, registry: ModelRegistry, settings: Settings) -> Iterator["Learner"]:
    """The one learner of a MODELS folder."""
    try:
        lock = FileLock(registry.workspace / ".learner.lock").acquire(blocking=False)
    except Timeout as error:
        raise StoreError(f"another `coldrank learn` is writing to {registry.location}") from error
    with lock:
        learner, stop = Learner(run, store, registry, settings), threading.Event()

        def beat() -> None:
            """So that a server at its limit waits for this learner, however long a round takes."""
            while not stop.wait(HEARTBEAT_SECONDS):
                with suppress(StateError):
                    note_learner(store, learner.features.position)

        heartbeat = threading.Thread(target=beat, daemon=True)
        heartbeat.start()
        try:
            yield learner
        finally:
            stop.set()
            heartbeat.join()  # if it outlived this thread, it would free the model as Python exits, which can abort


class Learner:
    """A round changes nothing on disk but by publishing and then checkpointing, so after a kill it is simply redone.

    Most rounds cost only what their events change. They save the changes since the last full checkpoint, and if that
    was published as a version, publish deltas of it, for which the average is frozen. Every `full_every` events it is
    thawed and a full checkpoint is saved. The next version to pass the gate is then a full one.
    """

    def __init__(self, path: Path, store: Store, registry: ModelRegistry, settings: Settings) -> None:
        self.store, self.registry, self.settings = store, registry, settings
        run, folder = Run.load(path), Folder(path, RUN, verify=False)
        self._run = run
        self._home, self._name = registry.workspace / ".learner", f"{folder.id}-{store.id}"
        self._versions, self._published = OpenVersions(registry), PublishedWeights(registry, self._name)
        saved, rate = LearnerState.latest(self._home, self._name), settings.learning_rate
        self._expired = 0  # the position up to which a learner before this one may have let events expire
        if saved is None:
            start = run.snapshot.origin.position_in(store.id)  # of a run that was trained on exported feedback
            if (served := self._versions.current()) and served.snapshot.origin.position_in(store.id) > start:
                oldest, counted_to = next(store.batches(0), None), checkpoints.position_of(run.snapshot, store) or 0
                self._expired = min(oldest.start, counted_to) if oldest else counted_to
            self.online_model = OnlineModel.of(run, rate)
            saved = LearnerState(run.snapshot, {}, Record(seen=start, erased=start))
        else:
            self.online_model = OnlineModel(run.summary.model, saved.snapshot.encoder, saved.model, rate)
        self._record, self._recent_users, self._is_waiting = saved.record, saved.recent_users, False
        self._owners, self._full = saved.counter_owners, saved.full
        self._lagging: LaggingStore | None = None
        self._remembered = Remembered()
        if self._record.seen > store.head() or not follows(saved.snapshot.origin, store):
            raise StoreError(
                f"{self._home} is ahead of --state, which must be an earlier copy; use a new MODELS folder"
            )
        if saved.snapshot.attributes.lacks_writes:  # a checkpoint of format 1 or 2 does not list the ids
            saved = replace(saved, snapshot=replace(saved.snapshot, attributes=run.snapshot.attributes))
        features = LiveFeatures.of(saved.snapshot, code_digits(run.snapshot.spec, run.sample), store)
        features = replace(features, changed_items=(*features.changed_items, *saved.written_items))
        self.features = checkpoints.restore(features, store, with_counts=False)
        if self._record.base:
            self.online_model.freeze()
        note_learner(store, self.features.position)
        if self._versions.current() is None:
            self._publish(run.export(self._home / "candidate", settings.precision))
        log.info("Learning from position %d", self.features.position)

    @property
    def _full_every(self) -> int:
        """A full version costs as much as the tables are large, so by default its cost per event is constant."""
        snapshot, given = self.features.snapshot, self.settings.full_every
        return (len(snapshot.users) + len(snapshot.items)) // 4 if given is None else given

    def _note(self, **changes: object) -> None:
        self._record = self._record.model_copy(update=changes)

    def _save(self) -> None:
        if self._full is None or self._record.learned >= max(self._full_every, 1):
            self._save_full()
            return
        self._note(base=self._record.base if self.online_model.is_frozen else None)
        self._state(self.online_model.changes(), self._full).save(self._home, self._name)

    def _state(self, model: dict[str, Columns], full: FullCheckpoint | None = None) -> LearnerState:
        snapshot, written = self.features.snapshot, self.features.changed_items
        return LearnerState(snapshot, model, self._record, self._recent_users, self._owners, written, full)

    def _save_full(self, base: Base | None = None) -> None:
        """`base` is the version that has just been published with these very weights and features, if any."""
        self._merge()
        self._note(learned=0, base=base)
        if base is None:
            self.online_model.thaw()
        path = self._state(self.online_model.state()).save(self._home, self._name)
        self._full = FullCheckpoint(path.name, Checkpoint(path).snapshot())
        snapshot = replace(self._full.snapshot, ties=self.features.snapshot.ties)  # it has the attributes merged too
        self._use(replace(self.features, snapshot=snapshot), self.features.position)

    def _merge(self) -> None:
        """Fold all changes into the tables. That takes time with their size, and has to be followed by `_save_full`."""
        self.online_model.rebase()
        merged = replace(self.features, snapshot=self.features.snapshot.merged(), changed_items=())
        self._use(merged, merged.position)
        self._owners, self._lagging = OwnerNotes(self._owners.all()), self._lagging and self._lagging.merged()
        self._full = None

    def _with_new_rows(self) -> LiveFeatures:
        return self.features.with_rows(*self.store.changed(max(self.features.position, self.features.rows_to)))

    def _use(self, features: LiveFeatures, position: int) -> None:
        snapshot = replace(features.snapshot, encoder=self.online_model.encoder)
        self.features = replace(features, snapshot=snapshot).ending_at(self.store, position)

    def _new_rollback(self) -> Rollback | None:
        rollback = self.registry.last_rollback()
        return rollback if rollback and rollback.id != self._record.rollback else None

    def _follow_changes(self) -> None:
        """What can happen between rounds, other than feedback: a rollback, a deleted user, or events being dropped."""
        if rollback := self._new_rollback():
            self.online_model = self._published.model_at(rollback.to, self._run, self.settings.learning_rate)
            self._note(rollback=rollback.id)
            self._forget(self.features.snapshot.deleted_users())
            log.warning("Version %d was pinned over newer ones, so what they learned is given up", rollback.to)
        if (position := last_deletion(self.store)) > self._record.erased:
            before, self.features = self.features.snapshot, self._with_new_rows()
            users = self.features.snapshot.deleted_users()
            users = users[self.features.snapshot.deleted_at(users) > self._record.erased]
            self._note(erased=position)
            self._forget(np.r_[users, before.aliases(users)])
        if (position := max(dropped(self.store), self._expired)) > self.features.position:
            features = checkpoints.restore(self._with_new_rows(), self.store)
            self._owners = self._owners.plus(checkpoints.owners(features.snapshot, self.store))
            position, self._lagging = max(position, features.counted_to), None
            self._use(features, position)
            self._note(seen=max(position, self._record.seen))
            self._save_full()
            log.warning("Events were dropped while no learner was running; going on from position %d", position)

    def _forget(self, users: Array) -> None:
        """The next version is a full one, since a delta would keep a base in use that has these users."""
        self.online_model.thaw()
        self._merge()
        recent, (encoder, state) = self._recent_users, without_embeddings(self.online_model, users, self._run)
        self.online_model = OnlineModel(self.online_model.kind, encoder, state, self.settings.learning_rate)
        snapshot = without_counts(self.features.snapshot, users, self._owners.all(), self._run)
        self.features = replace(self.features, snapshot=snapshot)
        self._owners = OwnerNotes(ownership.without_users(self._owners.all(), users))
        self._recent_users = take(recent, ~np.isin(recent["users"], users)) if recent else recent
        self._save_full()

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
        self._note(seen=end)
        if len(events) >= least or (len(events) and fresh >= settings.max_events):
            self._learn(features, events, end)
        else:
            if not len(events):
                self._use(features, end)
            self._save()
        self.release()
        return True

    def _learn(self, features: LiveFeatures, events: Events, end: int) -> None:
        cut, examples, held_out = self._divided(features, events)
        self._note(learned=self._record.learned + cut)
        if self._record.learned >= self._full_every:
            self.online_model.thaw()
        scores = self.online_model.learn(examples, features.position)
        if not np.isfinite(scores).all():
            raise DataError("online learning diverged; start it again with a smaller --learning-rate")

        position = int(events["position"][cut]) - 1 if cut < len(events) else end
        self._use(features.with_events(events.take(slice(cut)))[1], position)
        encoder = self.online_model.encoder
        counted = ownership.owners_in(encoder, ownership.personal_counters(encoder), take(events.columns, slice(cut)))
        self._owners = self._owners.plus(counted)
        losses = Evaluator(examples.labels, None).losses(main_scores(scores))
        losses = losses[examples.views & (examples.chances is None)]
        fields = {"position": position, "events": cut, "logloss": float(losses.mean()) if len(losses) else None}
        log.info("Learned", extra={"fields": fields})
        if len(held_out) and (base := self._offer(held_out)):
            self._save_full(base)
        else:
            self._save()

    def _divided(self, features: LiveFeatures, events: Events) -> Division:
        admitted = self._admitted(events)
        if not lags(features.snapshot.encoder):
            return divide(features, events, admitted, self.store, self.settings.label_window)
        lagging = self._lagging or LaggingStore(features)
        division, self._lagging = divide_lagging(features, events, admitted, self.store, lagging, self._remembered)
        return division

    def _admitted(self, events: Events) -> Array:
        if not (user_id := self.features.snapshot.spec.data.user_id):
            return np.ones(len(events), bool)
        users = events.columns[user_id][:, 0]
        self._recent_users = influence.with_events(self._recent_users, users[events.views])
        return influence.admitted(self._recent_users, events, users)

    def _offer(self, held: Events) -> Base | None:
        """Publish the model if it passes the gate. Returns the new version, if deltas of it may follow."""
        model, snapshot = self.online_model, self.features.snapshot
        verdict = gate.Verdict(None, self._record.evidence)
        if current := self._versions.current():
            level = gate.frozen_level(self._run, held) if may_owe_clicks(Feed.of(self.store), snapshot) else 0
            verdict = gate.compare(snapshot.spec, held, model.score(held), current, self.store, verdict.evidence, level)
            self._note(evidence=verdict.evidence)
        sides = (("candidate", verdict.candidate), ("current", verdict.current))
        fields = {name: quality.model_dump(exclude_defaults=True) for name, quality in sides if quality}
        if verdict.objection:
            log.info("Not published: %s", verdict.objection, extra={"fields": fields})
            return None
        holdout = Holdout(held.columns, len(held), gate.evaluator_of(snapshot.spec, held)) if current else None
        try:
            if holdout and (base := self._base()):
                bundle = self._write_delta(base, verdict.lift, holdout)
            else:
                bundle = self._write_full(verdict.lift, holdout)
        except ExportError as error:
            log.error("Not published: %s", error, extra={"fields": fields})
            model.thaw()  # if it was a delta, a full version may still work
            return None
        if self._new_rollback():  # which means that these weights have just been given up
            return None
        if takes_deltas := not bundle.delta and bundle.card.precision != "int8":
            model.freeze()
        number = self._publish(bundle, **fields)
        self._published.save(number, bundle, model)
        return Base(id=bundle.version, number=number) if takes_deltas else None

    def _base(self) -> tuple[int, Bundle] | None:
        """The full version that the next one can be a delta of."""
        base = self._record.base
        if not (base and self.online_model.is_frozen and (bundle := self._versions.get(base.number))):
            return None
        is_same = bundle.version == base.id and bundle.card.precision == self.settings.precision
        return (base.number, bundle) if is_same else None

    def _write_delta(self, base: tuple[int, Bundle], lift: float, holdout: Holdout) -> Bundle:
        model, features = self.online_model, self.features
        patches = model.patches(len(base[1].snapshot.encoder.vocabularies.pairs))
        delta = Delta(patches, model.learned_items(), np.concatenate(features.changed_items))
        return write_delta(self._home / "candidate", base, model.lifted(lift), features.snapshot, delta, holdout)

    def _write_full(self, lift: float, holdout: Holdout | None) -> Bundle:
        self._merge()
        model, snapshot, precision = self.online_model, self.features.snapshot, self.settings.precision
        return write_bundle(
            self._home / "candidate",
            model.kind,
            model.lifted(lift),
            snapshot,
            without_deleted_items(self._run.sample, snapshot),
            {"valid": holdout} if holdout else {},
            precision,
            patchable=[] if precision == "int8" else [*model.patchable(), "calibration"],
        )

    def _publish(self, bundle: Bundle, **fields: object) -> int:
        base = Base.of(bundle.folder)
        number = self.registry.publish(
            bundle.folder.path, keep=self.settings.keep, move=True, base=base.number if base else None
        )
        kind = f", as a delta of version {base.number}" if base else ""
        log.info("Published version %d, model %s%s", number, bundle.version, kind, extra={"fields": fields})
        return number

    def release(self) -> None:
        """Let the store expire what neither this learner nor a version in service needs any more."""
        origins = [bundle.snapshot.origin for bundle in self._versions.in_service()]
        served = min((origin.position_in(self.store.id) for origin in origins), default=0)
        expiry = time.time() - 3600 * self.settings.keep_hours
        oldest = next(self.store.batches(checkpoints.position_of(self.features.snapshot, self.store) or 0), None)
        # An earlier version, once rolled back to, has to count these too.
        if oldest and oldest.arrived < expiry and not checkpoints.save(self.features, self.store):
            expiry = 0
        needed_from = min(self.features.position, Feed.of(self.store).settled_to(self.features.position))
        note_learner(self.store, self.features.position)
        self.store.release(self._record.seen, min(served, needed_from), expiry)
