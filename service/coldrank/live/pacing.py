"""Background work that leaves the interpreter to requests."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_WORK_SECONDS, _REST_SECONDS = 0.0003, 0.001


@contextmanager
def paced() -> Iterator[None]:
    """This thread rests after each short spell of work.

    A request gives up the interpreter's lock dozens of times. Beside a thread that runs Python flat out, it would wait
    a whole switch interval to get it back each time.
    """
    until = time.perf_counter() + _WORK_SECONDS

    def rest(*_: object) -> None:
        nonlocal until
        if time.perf_counter() > until:
            time.sleep(_REST_SECONDS)
            until = time.perf_counter() + _WORK_SECONDS

    profiler = sys.getprofile()
    sys.setprofile(rest)
    try:
        yield
    finally:
        sys.setprofile(profiler)
