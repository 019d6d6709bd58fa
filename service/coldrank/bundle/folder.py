"""Sealed folders: written whole or not at all, versioned and checksummed. Runs and bundles are both one."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from coldrank.errors import StoreError, explain
from coldrank.features.values import Array
from coldrank.s3 import is_s3

Document = TypeVar("Document", bound=BaseModel)
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Format:
    """A kind of sealed folder. `version` is the one that is written, and every earlier one can be opened too."""

    name: str
    version: int
    made_by: str


def name_of(number: int) -> str:
    """That of a version's folder in a MODELS folder."""
    return f"{number:06}"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identity(files: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:12]


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def no_pause() -> None:
    pass


class Folder:
    """A sealed folder, opened. It hands out only the files that its manifest lists."""

    def __init__(self, path: Path, form: Format, *, verify: bool = True, pause: Callable[[], None] = no_pause) -> None:
        """`pause` is called before each file is read, so that a load in the background can be paced."""
        self.pause = pause
        self.path = self.source = path  # they differ for a private copy, whose source is what the user named
        try:
            self.manifest = (path / MANIFEST).read_bytes()
            manifest = json.loads(self.manifest)
            self.written_at = (path / MANIFEST).stat().st_mtime
            name, version, self.files = manifest["format"], manifest["version"], dict(manifest["files"])
        except OSError as error:
            problem = f"cannot read its {MANIFEST}: {error.strerror}" if path.exists() else "it does not exist"
            raise StoreError(f"{path} is not a {form.name} ({problem}); `{form.made_by}` makes one") from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise StoreError(f"{path / MANIFEST} is damaged") from error
        if name != f"coldrank {form.name}":
            raise StoreError(f"{path} is a {name}, not a {form.name}; `{form.made_by}` makes one")
        if not isinstance(version, int) or version < 1:
            raise StoreError(f"{path / MANIFEST} is damaged")
        if version > form.version:
            raise StoreError(
                f"{path} has {form.name} format {version}, and this release reads formats up to {form.version}; "
                "upgrade coldrank to open it"
            )
        self.version = version
        self.id = _identity(self.files)
        for file in self.files if verify else ():
            self.verify(file, self.file(file))

    def verify(self, name: str, file: Path) -> None:
        """Check one of the folder's files, or a copy of it."""
        if _digest(file) != self.files[name]:
            raise StoreError(f"{self.path / name} is damaged: its checksum differs from the manifest's")

    def file(self, name: str) -> Path:
        self.pause()
        path = self.path / name
        if name not in self.files or not os.path.isfile(path):
            raise StoreError(f"{self.path} is incomplete: {name} is missing")
        if not path.resolve().is_relative_to(self.path.resolve()):
            raise StoreError(f"{self.path} refers to {name}, which lies outside it")
        return path

    def array(self, name: str) -> Array:
        """Memory-mapped, and so shared by every process that opens it."""
        try:
            return np.asarray(np.load(self.file(f"{name}.npy"), mmap_mode="r", allow_pickle=False))
        except (ValueError, EOFError) as error:
            raise StoreError(f"{self.path / name}.npy is not a plain array") from error

    def document(self, name: str, model: type[Document]) -> Document:
        try:
            return model.model_validate_json(self.file(f"{name}.json").read_bytes())
        except ValidationError as error:
            raise StoreError(f"{self.path / name}.json is damaged: {explain(error)}") from error


class Draft:
    """A folder that is being written."""

    def __init__(self, path: Path, form: Format) -> None:
        self.path, self._form = path, form

    def file(self, name: str) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def array(self, name: str, array: Array) -> None:
        np.save(self.file(f"{name}.npy"), np.ascontiguousarray(array), allow_pickle=False)

    def document(self, name: str, document: BaseModel, **options: Any) -> None:
        self.file(f"{name}.json").write_text(document.model_dump_json(**options), encoding="utf-8")

    def seal(self) -> None:
        """Write the manifest. The draft can then be opened as a `Folder`, to be checked before it is published."""
        files = {name: _digest(self.path / name) for name in sorted(_contents(self.path) - {MANIFEST})}
        manifest = {"format": f"coldrank {self._form.name}", "version": self._form.version, "files": files}
        (self.path / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _contents(path: Path) -> set[str]:
    return {file.relative_to(path).as_posix() for file in path.rglob("*") if not file.is_dir() or file.is_symlink()}


def check_replaceable(path: Path, form: Format) -> None:
    """Refuse a destination that holds anything but an earlier folder of this format."""
    if is_s3(path):
        raise StoreError(f"a {form.name} cannot be written to S3; choose a local path")
    if not path.exists():
        return
    if not path.is_dir():
        raise StoreError(f"{path} is a file; a {form.name} is a folder, so choose another path")
    own: set[str] = set()
    with suppress(StoreError):
        own = {MANIFEST, *Folder(path, form, verify=False).files}
    if foreign := sorted(_contents(path) - own):
        raise StoreError(
            f"{path} holds {foreign[0]}, which is no part of a {form.name}; move it or choose another path"
        )


@contextmanager
def writing(path: Path, form: Format) -> Iterator[Draft]:
    """Build a folder beside `path`, and move it into place only if the block succeeds."""
    check_replaceable(path, form)
    target = path.resolve()
    draft = Draft(target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.draft"), form)
    previous = draft.path.with_suffix(".old")
    try:
        draft.path.mkdir(parents=True)
        yield draft
        draft.seal()
        for written in (*draft.path.rglob("*"), draft.path):
            sync(written)
        check_replaceable(path, form)
        if target.exists():
            target.rename(previous)
        draft.path.rename(target)
        sync(target.parent)
    except OSError as error:
        raise StoreError(f"cannot write the {form.name} {path}: {error.strerror or error}") from error
    finally:
        if previous.exists() and not target.exists():
            previous.rename(target)
        for leftover in (draft.path, previous):
            shutil.rmtree(leftover, ignore_errors=True)
