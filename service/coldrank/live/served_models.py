"""Where the servers of a state have their models, so that `events consume` need not be told."""

import logging
import os
import time
from pathlib import Path

from coldrank.errors import SpecError, StateError
from coldrank.live.event_log import note_spec
from coldrank.live.store import Store
from coldrank.s3 import described, is_s3
from coldrank.spec import Spec

log = logging.getLogger("coldrank")
_MODELS = "models"  # the record with the bundle or MODELS folder of the server that started last
_WAIT_SECONDS, _POLL_SECONDS = 30.0, 0.1
_FIX = "Name the servers' bundle or MODELS folder, as in `coldrank events consume models ...`"


def note_served(store: Store, location: Path, spec: Spec) -> None:
    """A server that only reads the state does not fail for this."""
    body = os.fsencode(described(location if is_s3(location) else location.absolute()))
    try:
        note_spec(store, spec)
        if store.record(_MODELS) != body:
            with store.exclusive():
                store.keep({_MODELS: body})
    except StateError as error:
        log.warning("Could not note in the state which models are served: %s", error)


def served_location(store: Store) -> Path:
    """It waits a little for a server that was started at the same time."""
    deadline = time.monotonic() + _WAIT_SECONDS
    if not store.record(_MODELS):
        log.info("Waiting for `coldrank serve` to start on this state, since no bundle was named")
    while not (body := store.record(_MODELS)):
        if time.monotonic() >= deadline:
            raise SpecError(f"no server of this release has run on --state, so its model is not known. {_FIX}")
        time.sleep(_POLL_SECONDS)
    location = Path(os.fsdecode(body))
    if not is_s3(location) and not location.exists():
        raise SpecError(f"the last server on --state had {location}, which does not exist here. {_FIX}")
    return location
