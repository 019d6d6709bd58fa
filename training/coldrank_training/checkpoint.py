"""Training state on disk, for `train`, `select` and `learn` alike."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from coldrank.bundle.folder import Document, Draft, Folder, Format, writing
from coldrank.bundle.snapshot import FeatureSnapshot, load_columns, save_columns
from coldrank.features.values import Columns

CHECKPOINT = Format("checkpoint", 4, "coldrank learn")
Parts = Mapping[str, Columns]  # named groups of arrays, such as the weights and the optimizer's state


class Checkpoint:
    """A sealed folder with a record, parts and perhaps a feature snapshot. Opening a damaged one is a `StoreError`."""

    def __init__(self, path: Path) -> None:
        self.folder = Folder(path, CHECKPOINT)

    @staticmethod
    def save(path: Path, record: BaseModel, parts: Parts, snapshot: FeatureSnapshot | None = None) -> None:
        with Checkpoint.writing(path, record, parts) as draft:
            if snapshot:
                snapshot.save(draft)

    @staticmethod
    @contextmanager
    def writing(path: Path, record: BaseModel, parts: Parts) -> Iterator[Draft]:
        """As `save`, for a caller that has more to add."""
        with writing(path, CHECKPOINT) as draft:
            draft.document("record", record)
            for name, columns in parts.items():
                save_columns(draft, name, columns)
            yield draft

    def record(self, model: type[Document]) -> Document:
        return self.folder.document("record", model)

    def parts(self, *names: str) -> dict[str, Columns]:
        """Those of the named parts that were saved, copied into memory."""
        saved = {name: load_columns(self.folder, name) for name in names if f"{name}/names.json" in self.folder.files}
        return {name: {key: np.array(array) for key, array in part.items()} for name, part in saved.items()}

    def part(self, name: str) -> Columns:
        """Empty if it was not saved."""
        return self.parts(name).get(name, {})

    def snapshot(self) -> FeatureSnapshot:
        return FeatureSnapshot.load(self.folder)
