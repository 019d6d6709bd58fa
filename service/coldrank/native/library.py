"""The compiled core, loaded. `core` is None where it cannot be loaded, and `problem` then says why.

Every call into it releases the GIL.
"""

import re
from typing import Any

import numpy as np
from cffi import FFI

from coldrank.native.build import SOURCES, library_path

REMEDY = "install a C compiler or `pip install ziglang`, then run `python -m coldrank.native.build`"
ffi: Any = FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", (SOURCES / "core.h").read_text(encoding="utf-8")))


def _load() -> tuple[Any, str]:
    path = library_path()
    if not path.exists():
        return None, "the native core has not been built"
    try:
        return ffi.dlopen(str(path), ffi.RTLD_NOW | getattr(ffi, "RTLD_NODELETE", 0)), ""  # its threads outlive Python
    except OSError as error:
        return None, f"the native core cannot be loaded: {error}"


core, problem = _load()
_ARRAYS = {
    np.dtype(dtype): ffi.typeof(f"{name}[]")
    for dtype, name in ((np.int32, "int32_t"), (np.int64, "int64_t"), (np.float32, "float"), (np.float64, "double"))
}


def pointer(array: Any) -> Any:
    """A contiguous array's memory, which it keeps alive. Passing it where another type is wanted raises `TypeError`."""
    return ffi.from_buffer(_ARRAYS[array.dtype], array)


def paths() -> list[str]:
    """The paths that this CPU can run, fastest first."""
    found: list[str] = []
    while core and (name := core.cr_path(len(found))):
        found.append(ffi.string(name).decode())
    return found
