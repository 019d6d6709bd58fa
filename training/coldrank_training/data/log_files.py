"""The files of a spec's training and validation rows, and which of their rows a run has yet to count."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import xxhash

from coldrank.bundle.origin import Origin
from coldrank.events.batch import Events
from coldrank.events.exported import ExportNote
from coldrank.features.stamps import SECOND
from coldrank.spec import Spec
from coldrank.spec.data import Role
from coldrank_training.data.feedback import ExportedFeedback
from coldrank_training.data.files import Source


class LogFiles:
    """They are exports of feedback, or the user's own logs. `earlier` describes the run that training starts from.

    A file which that run has read is not read again. In any other log of the user's, the rows after its last are new.
    """

    def __init__(self, spec: Spec, root: Path, earlier: Origin | None) -> None:
        roles: tuple[Role, ...] = ("train", "valid")
        self._earlier, self._logged_until = earlier or Origin(), 0
        self._sources = {role: source for role in roles if (source := Source.of(spec.data, root, role))}
        self._files = {role: source.files() for role, source in self._sources.items()}
        self._digests = {file: _digest(file) for files in self._files.values() for file in files}
        self._notes = {file: note for file in self._digests if (note := ExportNote.of(file))}
        self._new = {file for file, digest in self._digests.items() if digest not in self._earlier.files}
        self.feedback = ExportedFeedback(spec, self._notes, earlier, self._new)

    def own(self, role: Role) -> Source | None:
        """The user's own logs that are to be read, if there are any."""
        files = self._files.get(role, [])
        skipped = {file for file in files if file in self._notes or file not in self._new}
        return replace(self._sources[role], skipped=frozenset(skipped)) if len(skipped) < len(files) else None

    def exports(self, role: Role) -> list[Path]:
        return [file for file in self._files.get(role, []) if file in self._notes]

    def new_rows(self, batches: Iterator[Events]) -> Iterator[Events]:
        """Of the batches of one of the user's own logs."""
        for batch in map(self.feedback.without_deleted, batches):
            self.feedback.note_logged(batch)
            if batch.times is not None:
                self._logged_until = int(batch.times.max(initial=self._logged_until))
                if (last := self._earlier.last_time) is not None:
                    batch = self.feedback.without(batch, batch.times <= last, "from before the earlier run's end")
            yield batch

    def notes(self) -> list[str]:
        """For the user, once every row has been read."""
        known = len(self._digests) - len(self._new)
        notes = [f"The earlier run has read {known:,} of the {len(self._digests):,} files already"] if known else []
        return notes + self.feedback.notes()

    def origin(self) -> Origin:
        """What a run has seen once it has counted every row, apart from their times."""
        store, position, arrived = self._earlier.store, self._earlier.position, self._earlier.arrived
        if (last := self.feedback.last) and last.until > self._earlier.position_in(last.store):
            store, position, arrived = last.store, last.until, last.arrived
        return Origin(
            store=store,
            position=position,
            arrived=arrived,
            ends_at_position=store is not None and (arrived is None or self._logged_until <= arrived * SECOND),
            files=tuple(dict.fromkeys([*self._earlier.files, *self._digests.values()])),
        )


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()
