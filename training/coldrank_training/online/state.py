"""The learner's whole state at one position of the event log, in the MODELS folder."""

import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.table import Table
from coldrank.features.values import Columns
from coldrank.migrations.events import ties_of_version_1
from coldrank.spec import Strict
from coldrank_training.checkpoint import Checkpoint
from coldrank_training.online.gate import Evidence
from coldrank_training.online.ownership import Owners

MODEL_PARTS = ("weights", "average", "optimizer", "waiting", "owners")


class Record(Strict):
    seen: int = 0  # the last position that a round has read, those that it held out included
    erased: int = 0  # the position up to which deleted users have been forgotten
    rollback: str = ""  # the last one that has been followed
    evidence: Evidence = Evidence()


@dataclass(frozen=True)
class LearnerState:
    snapshot: FeatureSnapshot  # its origin has the position
    model: dict[str, Columns]
    record: Record
    recent_users: Columns = field(default_factory=dict)
    counter_owners: Owners = field(default_factory=dict)

    def save(self, home: Path, name: str) -> None:
        """Under a new name, and only then is the old one removed: there is a whole one at every moment."""
        path, parts = (
            home / f"{name}-{self.record.seen:020}-{time.time_ns()}",
            self.model | {"recent_users": self.recent_users, "counter_owners": self.counter_owners},
        )
        for at, counter in enumerate(self.snapshot.counts):
            if ties := self.snapshot.ties.get(counter, Layers()).whole():
                parts[f"ties/{at}"] = ties.columns | {"keys": ties.index.keys}
        Checkpoint.save(path, self.record, parts, self.snapshot)
        for other in home.iterdir():
            if other != path and other.is_dir():
                shutil.rmtree(other, ignore_errors=True)

    @classmethod
    def latest(cls, home: Path, name: str) -> "LearnerState | None":
        """`name` stands for the run and the store that were followed."""
        path = max(home.glob(f"{name}-[0-9]*"), default=None)
        if path is None:
            return None
        checkpoint = Checkpoint(path)
        snapshot, ties = checkpoint.snapshot(), {}
        if checkpoint.folder.version == 1:
            record = Record(seen=int(path.name[-20:]))
            ties = ties_of_version_1(checkpoint.folder.file("tie").read_bytes(), snapshot)
        else:
            record = checkpoint.record(Record)
        for at, counter in enumerate(snapshot.counts):
            for columns in checkpoint.parts(f"ties/{at}").values():
                ties[counter] = Layers().plus(Table(KeyIndex(columns.pop("keys")), columns))
        recent, owners = (checkpoint.parts(name).get(name, {}) for name in ("recent_users", "counter_owners"))
        return cls(replace(snapshot, ties=ties), checkpoint.parts(*MODEL_PARTS), record, recent, owners)
