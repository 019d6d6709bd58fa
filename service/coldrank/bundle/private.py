"""Private copies of bundles, so that nothing that is done to a bundle's folder can touch a running model.

A model maps its large files into memory, and a mapped file changes with the file on the disk. So the model runs on a
copy in a temporary folder. All of one user's processes that open the same bundle use the same copy, and so share its
memory. Each holds a lock on it, and whoever finds a copy without a lock deletes it.
"""

import atexit
import os
import shutil
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.delta import Base
from coldrank.bundle.folder import MANIFEST, Folder, no_pause
from coldrank.bundle.shard import WHOLE, Shard
from coldrank.errors import StoreError

if sys.platform != "win32":
    import fcntl

_LEFT_FREE = 16 << 20  # bytes, for whatever else uses the same file system
_BASE = ".base"  # in a delta's copy, a link to the copy of its base
_OPEN: weakref.WeakValueDictionary[tuple[str, Shard], Bundle] = weakref.WeakValueDictionary()  # full ones, by id


class Hold:
    """A copy stays for as long as any process has one of these for it."""

    def __init__(self, copy: Path) -> None:
        self.path = copy
        descriptor = None
        while descriptor is None:  # another process may delete the new folder before it is locked
            copy.mkdir(exist_ok=True)
            descriptor = _lock(copy, fcntl.LOCK_SH)
        self._finalizer = weakref.finalize(self, _release, descriptor, copy.parent)
        self._base = Hold((copy / _BASE).readlink()) if (copy / _BASE).exists() else None

    def release(self) -> None:
        self._finalizer()
        if self._base:
            self._base.release()


def private_bundle(
    path: str | Path, pause: Callable[[], None] = no_pause, version: str | None = None, shard: Shard = WHOLE
) -> Bundle:
    """The bundle at `path`, verified, and opened from a private copy that lasts as long as the result does.

    If this machine still has a copy of `version`, that is opened, whatever is at `path` by now. Of the item
    terms, the copy has only those of the `shard`.
    """
    if sys.platform == "win32":  # there, a file that is mapped cannot be changed
        return Bundle(path, shard=shard)
    copies = (copy for place in _places() for copy in _copies_of(version + shard.tag, place)) if version else iter(())
    source = Folder(next(copies, Path(path)), BUNDLE, verify=False, pause=pause)
    hold = _copy(source, shard)
    try:
        base = None
        if wanted := Base.of(source):  # neither copied nor checked again, if this process serves it or another delta
            base = _OPEN.get((wanted.id, shard)) or _private_base(wanted, Path(path), pause, shard)
            with suppress(FileExistsError):
                (hold.path / _BASE).symlink_to(base.folder.path)
        bundle = Bundle(hold.path, verify=False, shard=shard, base=base)
    except StoreError as error:
        hold.release()
        raise StoreError(str(error).replace(str(hold.path), str(path))) from error
    bundle.folder.source, bundle.folder.pause = Path(path), pause
    weakref.finalize(bundle.folder, Hold.release, hold)
    if not bundle.delta:
        _OPEN[bundle.version, shard] = bundle
    return bundle


def _private_base(base: Base, delta: Path, pause: Callable[[], None], shard: Shard) -> Bundle:
    """A worker that starts late is given the delta's copy, and finds that of its base through the link."""
    held = (delta / _BASE).exists()
    return private_bundle((delta / _BASE).readlink() if held else base.beside(delta), pause, base.id, shard)


@cache
def shared_folder(name: str) -> Path:
    """A temporary folder that this user's processes share. It goes when the last one that asked for it has ended."""
    if sys.platform == "win32":
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()), ignore_errors=True)
        return folder
    problems = []
    for place in _places():
        try:
            _make_private(place)
            hold = Hold(place / name)
        except OSError as error:
            problems.append(f"{place.parent}: {error.strerror or error}")
        else:
            atexit.register(hold.release)
            return hold.path
    raise StoreError(f"cannot make a temporary folder ({'; '.join(problems)}); set TMPDIR to one that can be written")


def _copy(source: Folder, shard: Shard) -> Hold:
    """In the place that has it already, or else in the first with room for it."""
    name, problems = f"{source.id}{shard.tag}-{source.version}-{source.written_at:.3f}", []
    for place in sorted(_places(), key=lambda place: not os.path.exists(place / name / MANIFEST)):
        hold = None
        try:
            _make_private(place)
            _delete_unused(place)
            _fill((hold := Hold(place / name)).path, source, shard)
            return hold
        except (OSError, StoreError) as error:
            if hold:
                hold.release()
            if isinstance(error, StoreError):
                raise
            problems.append(f"{place.parent}: {error.strerror or error}")
    raise StoreError(
        f"cannot make the private copy that {source.path} is served from ({'; '.join(problems)}); "
        "set TMPDIR to a folder with room for the bundle"
    )


def _copies_of(version: str, place: Path) -> list[Path]:
    """Only those that are in use, since any other is about to be deleted."""
    with suppress(OSError):
        _make_private(place)
        _delete_unused(place)
        return [manifest.parent for manifest in place.glob(f"{version}-*/{MANIFEST}")]
    return []


def _places() -> list[Path]:
    return [base / f"coldrank-bundles-{os.getuid()}" for base in _temporary_folders()]


def _temporary_folders() -> list[Path]:
    folders = ["/var/tmp", "/dev/shm"]
    with suppress(FileNotFoundError):  # under a read-only root, there may be none
        folders.insert(0, tempfile.gettempdir())
    return [Path(folder) for folder in dict.fromkeys(folders)]


def _make_private(place: Path) -> None:
    place.mkdir(mode=0o700, exist_ok=True)
    status = place.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"other users can reach {place.name}")


def _fill(copy: Path, source: Folder, shard: Shard) -> None:
    """Copy the files that are not there yet. Every file is verified, so a damaged source is always refused."""
    with FileLock(copy / ".filling"):
        absent = [name for name in source.files if not (copy / name).exists()]
        size = sum(shard.size_of(source, name) for name in absent)
        if absent and shutil.disk_usage(copy).free < size + _LEFT_FREE:
            raise OSError(f"no room for {(size + _LEFT_FREE) >> 20:,} MiB")
        part = copy / ".part"
        for name in absent:
            if not (copy / name).resolve().is_relative_to(copy.resolve()):
                raise StoreError(f"{source.path} refers to {name}, which lies outside it")
            if shard.cuts(name):
                shard.copy_terms(source, name, part)
            else:
                shutil.copyfile(source.file(name), part)
                source.verify(name, part)  # the copy, since the source may be changing
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            part.replace(copy / name)
        if not (copy / MANIFEST).exists():
            part.write_bytes(source.manifest)
            os.utime(part, (source.written_at, source.written_at))
            part.replace(copy / MANIFEST)
    for name in source.files.keys() - absent:
        if not shard.cuts(name) or (shard.has_terms and source.path != copy):
            source.verify(name, source.file(name))


def _lock(folder: Path, how: int) -> int | None:
    """An open descriptor that holds the lock. None if the lock is taken, or if the folder has been deleted."""
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(FileNotFoundError, BlockingIOError):
            fcntl.flock(descriptor, how)
            if os.path.samestat(os.fstat(descriptor), folder.stat()):
                return descriptor
        os.close(descriptor)
    return None


def _release(descriptor: int, place: Path) -> None:
    os.close(descriptor)
    with suppress(OSError):
        _delete_unused(place)


def _delete_unused(place: Path) -> None:
    """This also clears up after a process that was killed."""
    for copy in place.iterdir():
        if (descriptor := _lock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
            shutil.rmtree(copy, ignore_errors=True)
            os.close(descriptor)
