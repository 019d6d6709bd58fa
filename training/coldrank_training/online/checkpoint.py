"""The learner's whole state at one position of the store, in a sealed folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from coldrank.bundle.folder import Folder, Format, writing
from coldrank.bundle.snapshot import FeatureSnapshot, load_columns, save_columns
from coldrank.features.values import Columns
from coldrank.live.events import Events

CHECKPOINT = Format("checkpoint", 1, "coldrank learn")
_PARTS = ("weights", "average", "optimizer", "waiting")


@dataclass(frozen=True)
class Checkpoint:
    snapshot: FeatureSnapshot  # its origin has the position
    online_model: dict[str, Columns]
    tie: Events | None
    seen: int  # the last position that a round has read, those that it held out included

    def save(self, home: Path, lineage: str) -> None:
        """Under a new name, and only then is the old one removed: there is a whole one at every moment."""
        path = home / f"{lineage}-{self.seen:020}"
        with writing(path, CHECKPOINT) as draft:
            self.snapshot.save(draft)
            for part in _PARTS:
                save_columns(draft, part, self.online_model[part])
            draft.file("tie").write_bytes(self.tie.pack() if self.tie else b"")
        for other in home.iterdir():
            if other != path and other.is_dir():
                shutil.rmtree(other, ignore_errors=True)

    @classmethod
    def latest(cls, home: Path, lineage: str) -> "Checkpoint | None":
        """`lineage` names the run and the store that were followed."""
        path = max(home.glob(f"{lineage}-*"), default=None)
        if path is None:
            return None
        folder = Folder(path, CHECKPOINT)
        tie = folder.file("tie").read_bytes()
        online_model = {part: load_columns(folder, part) for part in _PARTS}
        return cls(
            FeatureSnapshot.load(folder), online_model, Events.unpack(tie) if tie else None, int(path.name[-20:])
        )
