"""The NVIDIA driver, for what neither ONNX Runtime nor torch offers. Every call releases the GIL.

All of it is about the first visible GPU, and uses the primary context there, which both of those libraries use too.
"""

import ctypes
import functools
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

import numpy as np

from coldrank.errors import DeviceError, DeviceLostError
from coldrank.features.values import Array

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # device attributes
_NON_BLOCKING = 1  # a stream that does not wait for the default one
_DEFAULT_STREAM = c_void_p()
# What a working context may answer when asked about a stream: done, not done yet, or busy with a graph's capture.
_WORKING = {0, 600, *range(900, 909)}

_context: c_void_p | None = None  # until this process uses the GPU
_lost: str | None = None


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    cuda: tuple[int, int]  # the newest CUDA that the driver supports

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError("no NVIDIA driver was found") from error


def _explained(status: int) -> str:
    text = c_char_p()
    _library().cuGetErrorString(status, byref(text))
    return f"{(text.value or b'unknown error').decode()} (CUDA error {status})"


def _require(status: int, problem: str) -> None:
    if status:
        raise DeviceError(f"{problem}: {_explained(status)}")


def _device() -> c_int:
    device = c_int()
    status = _library().cuInit(0) or _library().cuDeviceGet(byref(device), 0)
    _require(status, "the NVIDIA driver found no usable GPU")
    return device


def find_gpu() -> Gpu:
    """It opens no context, and so takes none of the GPU's memory. Raises `DeviceError`."""
    library, device = _library(), _device()
    name, major, minor, version = ctypes.create_string_buffer(256), c_int(), c_int(), c_int()
    status = (
        library.cuDeviceGetName(name, len(name), device)
        or library.cuDeviceGetAttribute(byref(major), _CAPABILITY_MAJOR, device)
        or library.cuDeviceGetAttribute(byref(minor), _CAPABILITY_MINOR, device)
        or library.cuDriverGetVersion(byref(version))
    )
    _require(status, "the NVIDIA driver cannot describe the GPU")
    return Gpu(name.value.decode(), (major.value, minor.value), (version.value // 1000, version.value % 1000 // 10))


def open_context() -> None:
    """From now on, `check` watches the GPU. Raises `DeviceError`."""
    global _context
    if _context is None:
        context = c_void_p()
        _require(_library().cuDevicePrimaryCtxRetain(byref(context), _device()), "the GPU cannot be opened")
        _context = context


@contextmanager
def _in_context() -> Iterator[ctypes.CDLL]:
    open_context()
    library = _library()
    _require(library.cuCtxPushCurrent_v2(_context), "the GPU cannot be used")
    try:
        yield library
    finally:
        library.cuCtxPopCurrent_v2(byref(c_void_p()))


def check() -> None:
    """Raise `DeviceLostError` if this process has used the GPU and no longer can.

    After a fatal error, such as an illegal address or a fault of the card's memory, the driver answers every call with
    that error until the process ends. After any other, such as a lack of memory, it goes on working.
    """
    global _lost
    if _context is not None and _lost is None:
        try:
            with _in_context() as library:
                if (status := library.cuStreamQuery(_DEFAULT_STREAM)) not in _WORKING:
                    raise DeviceError(_explained(status))
        except DeviceError as error:
            _lost = f"the GPU has failed, and only a new process can use it again: {error}"
    raise_if_lost()


def raise_if_lost() -> None:
    """What `check` last found, without a call to the driver."""
    if _lost:
        raise DeviceLostError(_lost)


def create_stream() -> int:
    """The handle of a new stream, which lasts as long as the process."""
    stream = c_void_p()
    with _in_context() as library:
        _require(library.cuStreamCreate(byref(stream), _NON_BLOCKING), "the GPU cannot open a stream")
    return stream.value or 0


class DeviceArray:
    """A copy of an array on the GPU. Its memory goes back to the driver with the last reference to it.

    ONNX Runtime's own `OrtValue` would hold the GIL while it copies, and would come from an arena that rounds sizes up
    to a power of two and never shrinks.
    """

    def __init__(self, array: Array) -> None:
        array, address = np.ascontiguousarray(array), c_uint64()
        self.shape, self.dtype = array.shape, array.dtype
        with _in_context() as library:
            status = library.cuMemAlloc_v2(byref(address), c_size_t(max(array.nbytes, 1)))
            _require(status, f"the GPU has no room for a table of {array.nbytes / 2**20:,.0f} MiB")
            self.address = address.value
            weakref.finalize(self, _free, address).atexit = False
            status = library.cuMemcpyHtoD_v2(address, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
            # The copy may return before its last part has arrived, and other streams would not wait for that.
            _require(status or library.cuStreamSynchronize(_DEFAULT_STREAM), "a table cannot be copied to the GPU")


def _free(address: c_uint64) -> None:
    with suppress(DeviceError), _in_context() as library:
        library.cuMemFree_v2(address)
