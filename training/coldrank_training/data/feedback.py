"""The exported feedback among a spec's files, with each event counted once however those files overlap."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coldrank.bundle.origin import Origin
from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.events.exported import ExportNote, rise_of
from coldrank.features.hashing import mix, salt
from coldrank.features.index import KeyIndex
from coldrank.features.stamps import SECOND
from coldrank.features.store import alias_of
from coldrank.features.values import Array
from coldrank.spec import Spec
from coldrank_training.data.exports import export_batches, sources_of

_OF_THE_STATE = ["id", "position", "arrived"]


class _Choice(NamedTuple):
    """Of one file's rows."""

    rows: Array  # a mask of those to learn
    late_clicks: Array  # and of those whose impression the earlier run has counted, and whose click it has not
    labels: Array


class ExportedFeedback:
    """`earlier` describes the run that training starts from, whose events are left out.

    Hand every batch of the other files to `without_deleted` and `note_logged` before asking for `batches`.
    """

    def __init__(
        self,
        spec: Spec,
        notes: Mapping[Path, ExportNote],
        earlier: Origin | None,
        read: set[Path],
        *,
        is_period: bool = False,
    ) -> None:
        """Only the files in `read` may have rows that the earlier run lacks.

        The files of a *period*, such as one that a model is measured on, may have gaps. A late click on an impression
        from before them is no row of theirs.
        """
        self._is_period = is_period
        self._spec, self._earlier, self.left_out, self.remarks = spec, earlier, Counter[str](), list[str]()
        ended = {note.store: note.written for note in sorted(notes.values(), key=lambda note: note.written)}
        order = sorted(notes, key=lambda file: (ended[notes[file].store], notes[file].until, notes[file].written))
        self._notes = {file: notes[file] for file in order}
        self._newest = {note.store: note for note in self._notes.values()}  # the state in use comes last
        for _, group in () if is_period else groupby(order, lambda file: notes[file].store):
            self._check_for_gaps(list(group))
        self._first_time, self._spans, self._logged = np.iinfo(np.int64).max, list[Array](), list[Array]()
        files = [file for file in order if file in read]
        self.late_labels = np.zeros(len(spec.data.further_labels))  # what each has gained on the earlier run's rows
        self._choices = self._chosen(files)
        self.last = notes[files[-1]] if files else None  # it reaches furthest into the state in use
        self.deleted_users = self.deleted_since(Origin())

    def deleted_since(self, origin: Origin) -> Array:
        """The keys of the users whose deletion a run does not know of, with their aliases from earlier deletions."""
        last = {user: (note.store, at) for note in self._newest.values() for user, at in note.deleted_users.items()}
        due = {user for user, (store, at) in last.items() if at > origin.position_in(store)}
        earlier = {
            (user, at)
            for note in self._notes.values()
            for user, at in note.deleted_users.items()
            if user in due and (note.store, at) != last[user]
        }
        aliases = alias_of(*np.array(list(earlier), np.int64).reshape(-1, 2).T.copy())
        return np.union1d(np.fromiter(due, np.int64), aliases)

    def _check_for_gaps(self, files: list[Path]) -> None:
        """A run from scratch may begin anywhere, since dropping the oldest files is how a log is kept short."""
        reached = self._earlier.position_in(self._notes[files[0]].store) if self._earlier else None
        for file in sorted(files, key=lambda file: (self._notes[file].after, self._notes[file].start)):
            note = self._notes[file]
            if reached is not None and note.after > reached:
                raise DataError(
                    f"{file} goes on from position {note.after:,} of the event log, and what comes before it ends at "
                    f"{reached:,}. Add the missing export to data.train, or export the state again to a new file"
                )
            if reached and note.start > reached:
                self.remarks.append(f"Up to {note.start - reached:,} events had expired before {file} was exported")
            reached = max(reached or 0, note.until)

    def _chosen(self, files: list[Path]) -> dict[Path, _Choice]:
        """Each event is read from its last row that is not waiting, with the largest labels of all its rows."""
        if not files:
            return {}
        parts = [self._facts(file) for file in files]
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        distinct, owners = np.unique(rows["key"], return_inverse=True)

        def largest(values: Array, start: float = 0) -> Array:
            """Per row: over all the rows of its event."""
            found = np.full((len(distinct), *values.shape[1:]), start, values.dtype)
            np.maximum.at(found, owners, values)
            return np.asarray(found[owners])

        places, is_ripe = np.arange(1, len(owners) + 1), rows["counted"] | rows["new_click"]
        chosen = largest(places * is_ripe) == places
        is_known = largest(rows["known"]) | (largest(rows["followed"]) & ~largest(rows["counted"]))
        waiting = rows["waiting"] & ~largest(rows["counted"])
        self.left_out["that are still waiting for their clicks"] += len(np.unique(owners[waiting]))
        self.late_labels = (largest(rows["rises"]) * is_known[:, None])[np.unique(owners, return_index=True)[1]].sum(0)
        if self._is_period:
            self.left_out["that repeat an impression from before these files"] += len(
                np.unique(owners[is_known & ~largest(waiting)])
            )
        whole = chosen & ~is_known, chosen & is_known & largest(rows["new_click"]), largest(rows["labels"], -np.inf)
        ends = np.cumsum([len(part["key"]) for part in parts])[:-1]
        return dict(zip(files, map(_Choice, *(np.split(each, ends) for each in whole)), strict=True))

    def _facts(self, file: Path) -> dict[str, Array]:
        source, earlier = sources_of(file, self._spec), self._earlier or Origin()
        position, times = earlier.position_in(self._notes[file].store), source["time"]
        self._first_time = int(times.min(initial=self._first_time))
        counted, none = source["position"] > 0, np.zeros(len(times))
        rises = np.column_stack([none, *(source.get(rise_of(name), none) for name in self._spec.data.further_labels)])
        return {
            "key": source["key"],
            "labels": source["labels"],
            "rises": rises[:, 1:] * (source.get("late_position", none) > position)[:, None],
            "counted": counted,  # the impression, by the state and within this file
            "waiting": ~counted & (source["arrived"] > 0),
            "known": counted & ((source["position"] <= position) | earlier.covers(times, source["arrived"])),
            "new_click": (source["click_position"] > position) & ~earlier.covers(times, source["click_arrived"]),
            "followed": np.full(len(times), position > 0 or self._is_period),  # what no file has is from before
        }

    def without_deleted(self, batch: Events) -> Events:
        """The rows of another file, without those of the users whom the exports list as deleted."""
        if not len(self.deleted_users) or (user_id := self._spec.data.user_id) not in batch.columns:
            return batch
        return self.without(batch, np.isin(batch.columns[user_id][:, 0], self.deleted_users), "of deleted users")

    def note_logged(self, batch: Events) -> None:
        """Remember the rows of another file that the feedback may hold too."""
        if batch.times is not None and (overlaps := batch.times >= self._first_time).any():
            self._spans.append(np.array([batch.times.min(), batch.times.max()]))
            self._logged.append(self._identities(batch)[overlaps])

    def _identities(self, batch: Events) -> Array:
        keys = batch["time"]
        for name in (self._spec.data.user_id, self._spec.data.item_id):
            if name in batch.columns:
                keys = mix(keys, salt(name)) + batch.columns[name][:, 0]
        return keys

    def batches(self, files: Iterable[Path]) -> Iterator[Events]:
        """The rows to learn in these files, before any join. Negatives are sampled as the server's counters were."""
        logged = KeyIndex(np.unique(np.concatenate([np.empty(0, np.int64), *self._logged])))
        for file in (file for file in files if file in self._choices):
            for batch in self._read(file, self._choices[file].rows):
                if self._spans:
                    twice = logged.find(self._identities(batch)) >= 0
                    for first, last in self._spans:  # that file was written after these events had arrived
                        twice |= (first <= batch["time"]) & (batch["arrived"] * SECOND <= last)
                    batch = self.without(batch, twice, "of the feedback that the other files hold too")
                batch = batch.take(batch["label"] | self._are_sampled(batch))
                yield Events(batch.table.drop_columns(_OF_THE_STATE), batch.columns)

    def late_clicks(self) -> Iterator[Events]:
        """The new clicks on impressions that the earlier run has counted. One brings its view if that was left out."""
        for file, choice in self._choices.items():
            for batch in self._read(file, choice.late_clicks):
                batch = batch.with_facts(view=~self._are_sampled(batch))
                yield Events(batch.table.drop_columns(_OF_THE_STATE), batch.columns)

    def _are_sampled(self, batch: Events) -> Array:
        rate = self._spec.data.negative_rate
        return batch.draws(seed=1) < rate if rate < 1 else np.ones(len(batch), bool)

    def _read(self, file: Path, wanted: Array) -> Iterator[Events]:
        """A user who came back after a deletion goes by the alias that the server has for them."""
        user_id, stores = self._spec.data.user_id, list(self._newest)
        own, *later = (self._newest[store] for store in stores[stores.index(self._notes[file].store) :])
        positions = own.deleted_users | {user: np.iinfo(np.int64).max for note in later for user in note.deleted_users}
        deleted, deleted_at = KeyIndex(np.fromiter(positions, np.int64)), np.array([*positions.values(), 0])
        for batch in export_batches(file, self._spec, wanted, self._choices[file].labels):
            if positions and user_id in batch.columns:
                users = batch.columns[user_id][:, 0]
                ends = deleted_at[deleted.find(users)]
                batch = batch.with_columns(batch.columns | {user_id: alias_of(users, ends)[:, None]})
                batch = self.without(batch, batch["position"] <= ends, "of deleted users")
            yield batch

    def notes(self) -> list[str]:
        """For the user, once every row has been read."""
        return [f"Left out {count:,} rows {reason}" for reason, count in self.left_out.items() if count] + self.remarks

    def without(self, batch: Events, rows: Array, reason: str) -> Events:
        """The rows in the mask are counted in `left_out`, for the user."""
        self.left_out[reason] += int(rows.sum())
        return batch.take(~rows) if rows.any() else batch
