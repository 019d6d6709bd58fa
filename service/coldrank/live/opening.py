"""Opening the store that `--state` names."""

import re
from importlib.util import find_spec
from pathlib import Path

from coldrank.errors import SpecError
from coldrank.live.sqlite import FILE, SqliteStore
from coldrank.live.store import Store


def open_store(location: str | Path, *, create: bool = True) -> Store:
    """A folder, or the URL of a Redis. No error quotes a URL, which may hold a password."""
    if re.match(r"(rediss?|unix):", str(location), re.IGNORECASE):
        if find_spec("redis") is None:
            raise SpecError("--state: a Redis URL needs the redis package; install coldrank with its [cluster] extra")
        from coldrank.live.redis.store import RedisStore

        return RedisStore(str(location))
    if "://" in str(location) or not str(location):
        raise SpecError("--state: expected a folder, or a URL that starts with redis://, rediss:// or unix://")
    if not create and not Path(location, FILE).exists():
        raise SpecError(f"--state: {location} holds no live state. Give the folder that `coldrank serve` has")
    return SqliteStore(Path(location))
