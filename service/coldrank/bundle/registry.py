"""A MODELS folder: numbered bundles, of which the pinned one is served, or else the newest."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import ValidationError

from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.folder import MANIFEST, Folder, sync
from coldrank.errors import StoreError, explain, shown
from coldrank.spec import Strict

KEEP = 5
_INDEX, _ROLLBACK = "models.json", "rollback.json"


class _Index(Strict):
    format: Literal["coldrank models"] = "coldrank models"
    version: Literal[1] = 1
    pinned: int | None = None


class Rollback(Strict):
    """A pin of a version that was not the newest."""

    version: Literal[1] = 1
    id: str
    to: int


class ModelRegistry:
    """Readers take no lock: a version appears, and goes, by one rename."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pinned()

    @staticmethod
    def is_at(path: Path) -> bool:
        return (path / _INDEX).exists()

    @staticmethod
    def is_free(path: Path) -> bool:
        names = os.listdir(path) if path.is_dir() else ["a file"] * path.exists()
        return all(name.startswith(".") or name == "lost+found" for name in names)

    @classmethod
    def create(cls, path: Path) -> "ModelRegistry":
        """Open the folder, or start it if it is absent or empty."""
        if not cls.is_at(path):
            if not cls.is_free(path) and not cls.is_at(path):  # another process may have started it just now
                raise StoreError(f"{path} holds other files, and is no MODELS folder; choose another path")
            with _locked(path):
                if not cls.is_at(path):
                    _write(path / _INDEX, _Index())
        return cls(path)

    def pinned(self) -> int | None:
        try:
            return _Index.model_validate_json((self.path / _INDEX).read_bytes()).pinned
        except OSError as error:
            makers = "`coldrank learn` and `coldrank models publish` make one"
            raise StoreError(f"{self.path} is not a MODELS folder ({error.strerror}); {makers}") from error
        except ValidationError as error:
            raise StoreError(f"{self.path / _INDEX} is damaged, or from another release: {explain(error)}") from error

    def folder(self, number: int) -> Path:
        return self.path / f"{number:06}"

    def numbers(self) -> list[int]:
        """Oldest first."""
        return sorted(int(name) for name in os.listdir(self.path) if re.fullmatch("[0-9]{6}|[1-9][0-9]{6,}", name))

    def preferred(self) -> list[int]:
        """The versions, in the order in which a server tries them."""
        pinned = self.pinned()
        return sorted(self.numbers(), key=lambda number: (number != pinned, -number))

    def current(self) -> tuple[int, Bundle] | None:
        """The first preferred version that is whole."""
        return next(self._whole(self.preferred()), None)

    def _whole(self, numbers: list[int]) -> Iterator[tuple[int, Bundle]]:
        for number in numbers:
            try:
                yield number, Bundle(self.folder(number))
            except (StoreError, OSError):
                continue

    def publish(self, source: Path, *, keep: int = KEEP, move: bool = False) -> int:
        """Add a bundle as the newest version, and prune all but the `keep` newest and the pinned one."""
        files = Folder(source, BUNDLE, verify=not move)
        with _locked(self.path):
            incoming = self.path / ".incoming"
            try:
                shutil.rmtree(incoming, ignore_errors=True)
                if move:
                    source.rename(incoming)
                else:
                    _copy(files, incoming)
                number = max(self.numbers(), default=0) + 1
                incoming.rename(self.folder(number))
                sync(self.path)
            finally:
                shutil.rmtree(incoming, ignore_errors=True)
            for old in set(self.numbers()[:-keep]) - {self.pinned() or 0}:
                self.folder(old).rename(self.path / f".pruned-{uuid.uuid4().hex}")
            for pruned in self.path.glob(".pruned-*"):
                shutil.rmtree(pruned, ignore_errors=True)
        return number

    def pin(self, version: str) -> int:
        """`version` is a number, or the id that `/score` reports."""
        with _locked(self.path):
            numbers = self.numbers()[::-1]
            named = [number for number in numbers if version in (str(number), self.folder(number).name)]
            named = named or [number for number, bundle in self._whole(numbers) if bundle.version == version]
            if not named:
                raise StoreError(f"{self.path} has no version {shown(version)}; `coldrank models list` shows them")
            Bundle(self.folder(named[0]))
            self._pin(named[0])
        return named[0]

    def _pin(self, number: int) -> None:
        if number < max(self.numbers()):
            _write(self.path / _ROLLBACK, Rollback(id=uuid.uuid4().hex, to=number))
        _write(self.path / _INDEX, _Index(pinned=number))

    def last_rollback(self) -> Rollback | None:
        """It outlasts the pin, so that a learner that was not running at the time still follows it."""
        try:
            return Rollback.model_validate_json((self.path / _ROLLBACK).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise StoreError(f"{self.path / _ROLLBACK} is damaged: {explain(error)}") from error

    def unpin(self) -> None:
        with _locked(self.path):
            _write(self.path / _INDEX, _Index())

    def roll_back(self) -> int:
        """Pin the whole version before the current one."""
        with _locked(self.path):
            current, _ = self.current() or (0, None)
            for number, _ in self._whole([number for number in self.numbers()[::-1] if number < current]):
                self._pin(number)
                return number
        raise StoreError(f"{self.path} has no earlier version to roll back to")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / ".lock"):
            yield
    except OSError as error:
        raise StoreError(f"cannot write to {path}: {error.strerror or error}") from error


def _write(file: Path, document: Strict) -> None:
    draft = file.with_name(f".{file.name}")
    draft.write_text(document.model_dump_json(indent=1), encoding="utf-8")
    sync(draft)
    draft.replace(file)
    sync(file.parent)


def _copy(source: Folder, target: Path) -> None:
    """Only what the manifest lists, with its times."""
    for name in source.files:
        if not (target / name).resolve().is_relative_to(target.resolve()):
            raise StoreError(f"{source.path} refers to {name}, which lies outside it")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source.file(name), target / name)
    shutil.copy2(source.path / MANIFEST, target / MANIFEST)
    for written in (*target.rglob("*"), target):
        sync(written)
    Bundle(target)
