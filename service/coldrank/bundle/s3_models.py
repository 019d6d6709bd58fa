"""A MODELS folder in S3.

S3 has no rename and no lock. So a bundle is uploaded under a name of its own, and becomes a version only when the index
lists it. The index is one object, which is replaced only if nobody has changed it since it was read.
"""

import logging
import os
import random
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from pydantic import Field, ValidationError

from coldrank.bundle.bundle import BUNDLE
from coldrank.bundle.folder import MANIFEST, Folder, name_of
from coldrank.bundle.listing import INDEX, MAKERS, Listing, Rollback, Summary
from coldrank.bundle.private import shared_folder
from coldrank.errors import ColdrankError, StoreError, explain
from coldrank.s3 import ConflictError, MissingObjectError, S3Path, transfer_each
from coldrank.spec import Strict

log = logging.getLogger("coldrank")
_UPLOADS = "versions"
_TRIES = 30  # of a change to the index, against other writers
ABANDONED_SECONDS = 24 * 3600  # after which an upload that never became a version is deleted
_Name = Annotated[str, Field(pattern="^[0-9a-f-]+$")]


class _Upload(Strict):
    name: _Name  # of its folder under `versions`
    summary: Summary


class _Index(Strict):
    id: _Name  # made with the folder, so that no download is taken for a version of an earlier folder at this place
    listing: Listing = Listing()
    uploads: dict[int, _Upload] = {}  # noqa: RUF012
    changes: tuple[str, ...] = ()  # the last few, by which a writer whose reply was lost sees that it succeeded


class S3Models:
    poll_seconds = 1.0

    def __init__(self, url: str | Path) -> None:
        self._root = S3Path.parse(url)
        self._last: _Index | None = None

    @property
    def path(self) -> Path:
        """Where versions are downloaded to. The processes of one machine share it, and the last one deletes it."""
        return shared_folder(f"s3-{(self._last or self._read()[0]).id}")

    @property
    def workspace(self) -> Path:
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        return home / "coldrank" / (self._last or self._read()[0]).id

    def exists(self) -> bool:
        with suppress(MissingObjectError):
            return bool((self._root / INDEX).read())
        return False

    def is_free(self) -> bool:
        return next(self._root.entries(), None) is None

    def start(self) -> None:
        with suppress(ConflictError):  # another process has started it just now
            (self._root / INDEX).replace(_Index(id=uuid.uuid4().hex).model_dump_json(indent=1).encode(), None)

    def _read(self) -> tuple[_Index, str]:
        try:
            body, tag = (self._root / INDEX).read()
            self._last = index = _Index.model_validate_json(body)
        except MissingObjectError as error:
            raise StoreError(f"{self._root} is not a MODELS folder (it has no {INDEX}); {MAKERS}") from error
        except ValidationError as error:
            raise StoreError(f"{self._root / INDEX} is damaged, or from another release: {explain(error)}") from error
        return index, tag

    def listing(self) -> Listing:
        return self._read()[0].listing

    def last_rollback(self) -> Rollback | None:
        return self.listing().rollback

    def _index_with(self, number: int) -> _Index:
        index = self._last if self._last and number in self._last.uploads else self._read()[0]
        if number not in index.uploads:
            raise StoreError(f"{self._root} has no version {number}")
        return index

    def summary(self, number: int) -> Summary:
        return self._index_with(number).uploads[number].summary

    def folder(self, number: int) -> Path:
        """It is downloaded if need be, with its base if it is a delta."""
        index, home = self._index_with(number), self.path
        for each in sorted(index.listing.with_bases([number])):
            if not (target := home / name_of(each)).exists():
                with FileLock(home / ".downloading"):
                    if not target.exists():
                        self._forget_pruned(index)
                        self._download(index.uploads[each], target)
        return home / name_of(number)

    def _download(self, upload: _Upload, target: Path) -> None:
        source, draft = self._root / _UPLOADS / upload.name, target.with_name(".incoming")
        try:
            shutil.rmtree(draft, ignore_errors=True)
            (source / MANIFEST).download(draft / MANIFEST)
            os.utime(draft / MANIFEST, (upload.summary.written_at, upload.summary.written_at))
            files = Folder(draft, BUNDLE, verify=False)
            if files.id != upload.summary.id or any(".." in Path(name).parts or name[0] == "/" for name in files.files):
                raise StoreError(f"{source / MANIFEST} is not the one that was published")
            transfer_each(lambda name: (source / name).download(draft / name), list(files.files))
            Folder(draft, BUNDLE)
            draft.rename(target)
        except StoreError as error:
            raise StoreError(str(error).replace(str(draft), str(source))) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _forget_pruned(self, index: _Index) -> None:
        """A download past the index's last number is that of a process which has read a later index."""
        for folder in self.path.glob("[0-9]*"):
            if int(folder.name) not in index.uploads and int(folder.name) < max(index.uploads):
                shutil.rmtree(folder, ignore_errors=True)

    def _update(self, change: Callable[[_Index], _Index]) -> tuple[_Index, _Index]:
        """The index before and after. If another writer gets in between, the change is made again to theirs."""
        name, attempt = uuid.uuid4().hex[:12], None
        for tries in range(_TRIES):
            before, tag = self._read()
            if attempt and name in before.changes:
                return attempt
            after = change(before).model_copy(update={"changes": (*before.changes[-_TRIES:], name)})
            attempt = before, after
            with suppress(ConflictError):
                (self._root / INDEX).replace(after.model_dump_json(indent=1).encode(), tag)
                self._last = after
                return attempt
            time.sleep(random.uniform(0, 0.05 * tries))
        raise StoreError(f"other writers keep changing {self._root}; try again")

    def edit(self, change: Callable[[Listing], Listing], *, repair: bool = False) -> Listing:
        """Only the index knows the versions here, so there is no `repair` of a damaged one."""
        return self._update(lambda index: index.model_copy(update={"listing": change(index.listing)}))[1].listing

    def add(self, files: Folder, change: Callable[[Listing], Listing], *, move: bool) -> int:
        """`change` gives the bundle its number, and drops the numbers of the versions to prune."""
        change(self.listing())  # so that a refusal comes before the upload
        upload = _Upload(name=f"{files.id}-{uuid.uuid4().hex[:12]}", summary=Summary.of(files))
        target = self._root / _UPLOADS / upload.name
        transfer_each(lambda name: (target / name).upload(files.path / name), [*files.files, MANIFEST])

        def listed(index: _Index) -> _Index:
            listing = change(index.listing)
            uploads = {number: index.uploads.get(number, upload) for number in listing.numbers}
            return index.model_copy(update={"listing": listing, "uploads": uploads})

        before, after = self._update(listed)
        number = after.listing.numbers[-1]
        if move:
            self._keep_as_downloaded(files.path, number, after)
        try:
            self._sweep(before)
        except ColdrankError as error:  # the version is published, and a later one sweeps again
            log.warning("Pruned versions were not deleted: %s", error)
        return number

    def _keep_as_downloaded(self, bundle: Path, number: int, index: _Index) -> None:
        draft, target = self.path / ".incoming", self.path / name_of(number)
        with FileLock(self.path / ".downloading"), suppress(OSError):  # without it, it is downloaded when it is needed
            self._forget_pruned(index)
            shutil.rmtree(draft, ignore_errors=True)
            shutil.move(bundle, draft)
            draft.rename(target)
        shutil.rmtree(bundle, ignore_errors=True)

    def _sweep(self, before: _Index) -> None:
        """Delete the files of pruned versions, and of uploads that were cut short. Ages are by S3's own clock."""
        home = self._root / _UPLOADS
        entries = list(home.entries())
        listed, were_listed = ({each.name for each in index.uploads.values()} for index in (self._read()[0], before))
        long_ago = max((entry.written_at for entry in entries), default=0) - ABANDONED_SECONDS
        unused = [
            entry.name
            for entry in entries
            if (upload := entry.name.partition("/")[0]) not in listed
            and (upload in were_listed or entry.written_at <= long_ago)
        ]
        transfer_each(lambda name: (home / name).delete(), unused)
