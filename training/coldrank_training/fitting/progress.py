"""Work done so far, kept on disk so that an interrupted command goes on where it stopped."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash
from pydantic import BaseModel

from coldrank.bundle.folder import Folder, Format, writing
from coldrank.bundle.snapshot import load_columns, save_columns
from coldrank.errors import StoreError
from coldrank.features.values import Array, Columns
from coldrank.spec import Spec
from coldrank_training.data.log import Dataset

Document = TypeVar("Document", bound=BaseModel)
Parts = Mapping[str, Columns]
_STEP = Format("step of progress", 1, "coldrank train")
_MARKER = "coldrank-progress"


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _arrays(dataset: Dataset) -> Iterator[Array]:
    for log in chain(dataset.train, [dataset.valid]):
        yield from (array for array in (*log.columns.values(), log.labels, log.times, log.teacher) if array is not None)
    for table in (dataset.users, dataset.items):
        yield from (table.index.keys, *table.columns.values())


def fingerprint(spec: Spec, dataset: Dataset, device: str) -> str:
    """Changes with anything that a fit depends on."""
    data = [xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).data) for array in _arrays(dataset)]
    return _digest(version("coldrank"), spec.model_dump_json(), data, device)


def save_step(step: Path, result: BaseModel, parts: Parts) -> None:
    with writing(step, _STEP) as draft:
        draft.document("result", result)
        for name, columns in parts.items():
            save_columns(draft, name, columns)


def load_step(step: Path, model: type[Document]) -> tuple[Document, Parts] | None:
    """A step that is damaged is removed, to be done again."""
    with suppress(StoreError):
        folder = Folder(step, _STEP)
        names = [file.removesuffix("/names.json") for file in folder.files if file.endswith("/names.json")]
        parts = {name: {key: np.array(array) for key, array in load_columns(folder, name).items()} for name in names}
        return folder.document("result", model), parts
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
        return f"{'Resuming from' if self.resumed else 'Keeping progress in'} {self.path}"

    def step(self, kind: str, *key: object) -> Path:
        return self.path / kind / _digest(*key)

    def remember(self, step: Path, model: type[Document], make: Callable[[], Document]) -> Document:
        if kept := load_step(step, model):
            return kept[0]
        save_step(step, result := make(), {})
        return result

    def forget(self, kind: str) -> None:
        shutil.rmtree(self.path / kind, ignore_errors=True)

    def tidy(self) -> None:
        """Leave no folder behind that holds no step."""
        if self.path.exists() and [entry.name for entry in self.path.iterdir()] == [_MARKER]:
            self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
