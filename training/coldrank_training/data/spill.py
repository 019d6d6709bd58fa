"""Arrays set aside on disk. They are read back by copying, never mapped, so that they cost no resident memory."""

import tempfile
import threading
import weakref
from dataclasses import dataclass

import numpy as np

from coldrank.errors import DiskError
from coldrank.features.values import Array


class SpillFile:
    """A temporary file with no name, so that it goes with its process however that ends. Threads may share it."""

    def __init__(self) -> None:
        self._file, self._lock, self._size = tempfile.TemporaryFile(prefix="coldrank-"), threading.Lock(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def keep(self, array: Array) -> "SpilledArray":
        with self._lock:
            offset = self._file.seek(self._size)
            try:
                self._size += self._file.write(np.ascontiguousarray(array).data)
                self._file.flush()
            except OSError as error:
                raise DiskError(
                    f"cannot set the log's rows aside in {tempfile.gettempdir()}: {error.strerror}. "
                    "Point TMPDIR at a disk with more room"
                ) from error
        return SpilledArray(self, offset, array.shape, array.dtype)

    def fill(self, array: Array, offset: int) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.data)


@dataclass(frozen=True)
class SpilledArray:
    spill: SpillFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    def read(self, start: int, stop: int, into: Array | None = None) -> Array:
        """The rows from `start` to `stop`, of which there is at least one."""
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype) if into is None else into
        self.spill.fill(rows, self.offset + start * rows[:1].nbytes)
        return rows
