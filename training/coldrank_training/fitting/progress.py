"""Work done so far, kept on disk so that an interrupted command goes on where it stopped."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xxhash

from coldrank.bundle.folder import Document
from coldrank.errors import StoreError
from coldrank.features.values import Array
from coldrank.spec import Spec
from coldrank_training.checkpoint import Checkpoint, Parts
from coldrank_training.data.log import Dataset

_MARKER = "coldrank-progress"


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _arrays(dataset: Dataset) -> Iterator[Array]:
    for log in dataset.every_row:
        yield from (array for array in (*log.columns.values(), log.labels, log.times, log.teacher) if array is not None)
    for table in (dataset.users, dataset.items):
        yield from (table.index.keys, *table.columns.values())


def fingerprint(spec: Spec, dataset: Dataset, device: str) -> str:
    """Changes with anything that a fit depends on."""
    data = [xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).data) for array in _arrays(dataset)]
    sizes = len(dataset.train), len(dataset.late_clicks), len(dataset.deleted_users)
    return _digest(version("coldrank"), spec.model_dump_json(), data, sizes, device)


def resume(step: Path, model: type[Document], *parts: str) -> tuple[Document, Parts] | None:
    """The record and these parts of the step's checkpoint. A damaged checkpoint is removed, and the step done again."""
    with suppress(StoreError):
        checkpoint = Checkpoint(step)
        return checkpoint.record(model), checkpoint.parts(*parts)
    shutil.rmtree(step, ignore_errors=True)
    return None


class Progress:
    """The folder `RUN.progress`. Each step in it is whole or absent."""

    def __init__(self, run: Path, key: str) -> None:
        target = run.resolve()
        self.path = target.with_name(f"{target.name}.progress")
        marker = self.path / _MARKER
        if self.path.exists() and not marker.is_file() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise StoreError(f"{self.path} is where progress would be kept, but it holds something else; move it")
        self.resumed = marker.is_file() and marker.read_bytes() == key.encode()
        if not self.resumed:
            self.remove()
            self.path.mkdir(parents=True, exist_ok=True)
            marker.write_text(key, encoding="utf-8")

    def __str__(self) -> str:
        return f"Resuming from {self.path}" if self.resumed else "If this is interrupted, the same command resumes it"

    def step(self, kind: str, *key: object) -> Path:
        return self.path / kind / _digest(*key)

    def remember(self, step: Path, model: type[Document], make: Callable[[], Document]) -> Document:
        if saved := resume(step, model):
            return saved[0]
        Checkpoint.save(step, result := make(), {})
        return result

    def forget(self, kind: str) -> None:
        shutil.rmtree(self.path / kind, ignore_errors=True)

    def tidy(self) -> None:
        """Leave no folder behind that holds no step."""
        if self.path.exists() and [entry.name for entry in self.path.iterdir()] == [_MARKER]:
            self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
