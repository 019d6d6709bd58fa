"""Background work that leaves the interpreter to requests."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SHORTEST_WORK, _REST_PER_WORK, _LONGEST_REST = 0.0003, 4, 0.05


@contextmanager
def paced(needed: bool = True) -> Iterator[Callable[[], None]]:
    """Yields `pause`, to be called between the steps of the work. Inside the block, it rests for longer than they took.

    A request gives up the interpreter's lock many times, and beside a busy thread it waits each time to get it back.
    """
    since = time.thread_time()

    def pause() -> None:
        nonlocal since
        if needed and (worked := time.thread_time() - since) > _SHORTEST_WORK:
            time.sleep(min(_REST_PER_WORK * worked, _LONGEST_REST))
            since = time.thread_time()

    yield pause
    needed = False
