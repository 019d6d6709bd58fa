"""A MODELS folder on a file system. Readers take no lock: a version appears, and goes, by one rename."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.folder import MANIFEST, Folder, name_of, sync
from coldrank.bundle.listing import INDEX, MAKERS, Listing, Rollback, Summary
from coldrank.errors import StoreError, explain

_ROLLBACK = "rollback.json"
_NOT_IN_THE_INDEX = {"numbers", "rollback"}  # the first are the names of folders, and the second has its own file


class LocalModels:
    poll_seconds = 0.25

    def __init__(self, path: Path) -> None:
        self.path = self.workspace = path

    def exists(self) -> bool:
        return (self.path / INDEX).exists()

    def is_free(self) -> bool:
        names = os.listdir(self.path) if self.path.is_dir() else ["a file"] * self.path.exists()
        return all(name.startswith(".") or name == "lost+found" for name in names)

    def start(self) -> None:
        with self._locked():
            if not self.exists():
                self._save_index(Listing())

    def listing(self) -> Listing:
        try:
            numbers = self._numbers()  # first, since the index speaks of a new version before its folder appears
            index = Listing.model_validate_json((self.path / INDEX).read_bytes())
        except OSError as error:
            raise StoreError(f"{self.path} is not a MODELS folder ({error.strerror}); {MAKERS}") from error
        except ValidationError as error:
            raise StoreError(f"{self.path / INDEX} is damaged, or from another release: {explain(error)}") from error
        return index.but(numbers=numbers)

    def _numbers(self) -> tuple[int, ...]:
        names = [name for name in os.listdir(self.path) if re.fullmatch("[0-9]{6}|[1-9][0-9]{6,}", name)]
        return tuple(sorted(map(int, names)))

    def last_rollback(self) -> Rollback | None:
        try:
            return Rollback.model_validate_json((self.path / _ROLLBACK).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise StoreError(f"{self.path / _ROLLBACK} is damaged: {explain(error)}") from error

    def folder(self, number: int) -> Path:
        return self.path / name_of(number)

    def summary(self, number: int) -> Summary:
        return Summary.of(Bundle(self.folder(number)).folder)

    def edit(self, change: Callable[[Listing], Listing], *, repair: bool = False) -> Listing:
        """With `repair`, an index that cannot be read counts as an empty one."""
        with self._locked():
            try:
                before = self.listing()
            except StoreError:
                if not repair:
                    raise
                before = Listing(numbers=self._numbers())
            after = change(before)
            if after.rollback:
                _write(self.path / _ROLLBACK, after.rollback.model_dump_json(indent=1))
            self._save_index(after)
        return after

    def add(self, files: Folder, change: Callable[[Listing], Listing], *, move: bool) -> int:
        """`change` gives the bundle its number, and drops the numbers of the versions to prune."""
        with self._locked():
            before, incoming = self.listing(), self.path / ".incoming"
            after = change(before)
            try:
                shutil.rmtree(incoming, ignore_errors=True)
                if move:
                    shutil.move(files.path, incoming)
                else:
                    _copy(files, incoming)
                if after.but(numbers=before.numbers) != before:
                    self._save_index(after)
                incoming.rename(self.folder(after.numbers[-1]))
                sync(self.path)
            finally:
                shutil.rmtree(incoming, ignore_errors=True)
            for old in sorted(set(before.numbers) - set(after.numbers), reverse=True):  # a delta before its base
                self.folder(old).rename(self.path / f".pruned-{uuid.uuid4().hex}")
            for pruned in self.path.glob(".pruned-*"):
                shutil.rmtree(pruned, ignore_errors=True)
        return after.numbers[-1]

    def _save_index(self, listing: Listing) -> None:
        _write(self.path / INDEX, listing.model_dump_json(indent=1, exclude=_NOT_IN_THE_INDEX))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path / ".lock"):
                yield
        except OSError as error:
            raise StoreError(f"cannot write to {self.path}: {error.strerror or error}") from error


def _write(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}")
    draft.write_text(text, encoding="utf-8")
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
