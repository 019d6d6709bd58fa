"""The learner's whole state at one position of the event log, in the MODELS folder.

A round saves only what has changed since the last full checkpoint, so there are at most two: that one, and the changes.
"""

import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from coldrank.bundle import changes
from coldrank.bundle.delta import Base
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.table import Table
from coldrank.features.values import Array, Columns
from coldrank.migrations.events import ties_of_version_1
from coldrank.spec import Strict
from coldrank_training.checkpoint import CHECKPOINT, Checkpoint
from coldrank_training.online.gate import Evidence
from coldrank_training.online.online_model import CHANGED_PARTS, PARTS, with_changes
from coldrank_training.online.ownership import OwnerNotes


class Record(Strict):
    seen: int = 0  # the last position that a round has read, those that it held out included
    erased: int = 0  # the position up to which deleted users have been forgotten
    rollback: str = ""  # the last one that has been followed
    evidence: Evidence = Evidence()
    full: str = ""  # the name of the full checkpoint, in one that has only the changes since
    learned: int = 0  # events, since the full checkpoint
    base: Base | None = None  # the version that the full checkpoint was published as, while deltas of it may follow


@dataclass(frozen=True)
class FullCheckpoint:
    name: str
    snapshot: FeatureSnapshot


@dataclass(frozen=True)
class LearnerState:
    snapshot: FeatureSnapshot  # its origin has the position
    model: dict[str, Columns]
    record: Record
    recent_users: Columns = field(default_factory=dict)
    counter_owners: OwnerNotes = field(default_factory=OwnerNotes)
    written_items: tuple[Array, ...] = ()  # keys whose row or own counters have changed since the full checkpoint
    full: FullCheckpoint | None = None  # the one that this state has gone on from

    def save(self, home: Path, name: str) -> Path:
        """With a `full` checkpoint it saves only the changes, and `model` has the model's.

        It takes a new name, and only then is the old one removed: there is a whole state at every moment.
        """
        path = home / f"{name}-{self.record.seen:020}-{time.time_ns()}"
        record = self.record.model_copy(update={"full": self.full.name if self.full else ""})
        parts = self.model | {"recent_users": self.recent_users}
        parts["counter_owners"] = self.counter_owners.new if self.full else self.counter_owners.all()
        parts["written_items"] = {str(at): keys for at, keys in enumerate(self.written_items)}
        for at, counter in enumerate(self.snapshot.counts):
            if ties := self.snapshot.ties.get(counter, Layers()).whole():
                parts[f"ties/{at}"] = ties.columns | {"keys": ties.index.keys}
        with Checkpoint.writing(path, record, parts) as draft:
            if self.full:
                changes.save_changes(draft, self.snapshot, self.full.snapshot)
            else:
                self.snapshot.save(draft)
        for other in home.iterdir():
            if other.name not in (path.name, record.full) and other.is_dir():
                shutil.rmtree(other, ignore_errors=True)
        return path

    @classmethod
    def latest(cls, home: Path, name: str) -> "LearnerState | None":
        """`name` stands for the run and the store that were followed."""
        path = max(home.glob(f"{name}-[0-9]*"), default=None)
        if path is None:
            return None
        last, ties = Checkpoint(path), {}
        record = Record(seen=int(path.name[-20:])) if last.folder.version == 1 else last.record(Record)
        first = Checkpoint(home / record.full) if record.full else last
        full = FullCheckpoint(first.folder.path.name, snapshot := first.snapshot())
        model, owners = first.parts(*PARTS), OwnerNotes(first.part("counter_owners"))
        if record.full:
            snapshot, model = (
                changes.with_changes(snapshot, last.folder),
                with_changes(model, last.parts(*CHANGED_PARTS)),
            )
            owners = owners.plus(last.part("counter_owners"))
        if last.folder.version == 1:
            ties = ties_of_version_1(last.folder.file("tie").read_bytes(), snapshot)
        for at, counter in enumerate(snapshot.counts):
            if columns := last.part(f"ties/{at}"):
                ties[counter] = Layers().plus(Table(KeyIndex(columns.pop("keys")), columns))
        recent, written = last.part("recent_users"), tuple(last.part("written_items").values())
        is_current = first.folder.version == last.folder.version == CHECKPOINT.version  # or the next save is a full one
        return cls(replace(snapshot, ties=ties), model, record, recent, owners, written, full if is_current else None)
