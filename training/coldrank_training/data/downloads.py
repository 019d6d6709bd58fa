"""Logs in S3. Their files are downloaded, and then read as any others are."""

import re
import tempfile
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath

from coldrank.bundle.private import shared_folder
from coldrank.errors import DataError
from coldrank.s3 import S3Path, transfer_each

_tags: dict[Path, str] = {}  # of the objects that this process has downloaded


@cache
def _home() -> Path:
    return shared_folder(f"s3-logs-{uuid.uuid4().hex[:8]}")


def downloaded(url: S3Path, find: Callable[[Path, str], list[Path]]) -> list[Path]:
    """The objects that a URL stands for, as files that last as long as the process.

    `find` chooses them from a tree of empty files with the objects' names, so a prefix or a glob means what it would
    mean on a disk.
    """
    bucket = S3Path(url.bucket, "")
    entries = {entry.name: entry for entry in bucket.entries(re.split(r"[*?\[]", url.key)[0]) if _is_a_path(entry.name)}
    folders = {str(folder) for name in entries for folder in PurePosixPath(name).parents}
    with tempfile.TemporaryDirectory() as outline:
        for name in entries.keys() - folders:  # some tools mark a folder with an empty object of its name
            Path(outline, name).parent.mkdir(parents=True, exist_ok=True)
            Path(outline, name).touch()
        names = [file.relative_to(outline).as_posix() for file in find(Path(outline), f"./{url.key}")]

    home = _home() / url.bucket
    try:
        stale = [name for name in names if _tags.get(home / name) != entries[name].tag]
        transfer_each(lambda name: (bucket / name).download(home / name), stale)
    except OSError as error:
        raise DataError(
            f"cannot download {url}: {error.strerror or error}; set TMPDIR to a folder with room"
        ) from error
    _tags.update({home / name: entries[name].tag for name in stale})
    return [home / name for name in names]


def _is_a_path(key: str) -> bool:
    """A key can be any text, and one with `..` would lead out of the folder of downloads."""
    return {"", ".", ".."}.isdisjoint(key.split("/"))
