"""When a command lets Python make a full garbage collection, which walks every object of every imported module."""

import atexit
import gc

_USUAL_THRESHOLDS = gc.get_threshold()
_RARE = 1000  # collections of the middle generation between two full ones, where Python has 10


def start_up() -> None:
    """Importing torch and tracing a model would set off several that free nothing, and so would the exit."""
    gc.set_threshold(*_USUAL_THRESHOLDS[:2], _RARE)
    atexit.register(gc.freeze)


def settle() -> None:
    """For a process that runs until it is stopped. It collects as usual again, but skips all that it has loaded."""
    gc.freeze()
    gc.set_threshold(*_USUAL_THRESHOLDS)
