"""The connection to Redis, and its failures in our own words. No message holds the URL or its password."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from coldrank.errors import DiskError, SpecError, StateError
from coldrank.live.store import OutageError

_TIMEOUT_SECONDS = 3
_RESTART = "put its data back, or restart every server and the learner to go on from what it holds"
NO_AOF = (
    "keeps no append-only file, so it would lose acknowledged writes; set `appendonly yes` and `appendfsync always`. "
    "For a managed service that keeps its data by other means, add ?persistence=managed to the URL"
)
REFUSALS = {  # by the scripts
    "replaced": f"was flushed, or holds another state than before; {_RESTART}",
    "older": f"has lost writes, as after a restore from an older copy; {_RESTART}",
    "damaged": "lacks some of the `coldrank:*` keys, or has others' data in them; restore it, or use an empty database",
    "format": "has moved to another state format; upgrade coldrank",
    "volatile": NO_AOF,
    "forbidden": "does not let this user write; allow it `+@read +@write +@scripting +info +select ~coldrank:*`",
}


class Link:
    def __init__(self, url: str) -> None:
        options = _options(url)
        self.needs_aof = options.pop("persistence") == "aof"  # as opposed to a service's replicas or its own log
        self._password = options.get("password")
        place = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.name = f"Redis at {place} (database {options.get('db', 0)})"
        self.client = redis.Redis(connection_pool=redis.ConnectionPool(**options))
        self._outage: str | None = None
        self._trying = threading.Lock()

    @contextmanager
    def calling(self) -> Iterator[redis.Redis]:
        """In an outage one thread at a time tries again, and the others fail at once."""
        outage = self._outage
        if outage and not self._trying.acquire(blocking=False):
            raise OutageError(outage)
        try:
            yield self.client
            self._outage = None
        except redis.RedisError as error:
            raise self._explained(error) from None
        finally:
            if outage:
                self._trying.release()

    def _explained(self, error: redis.RedisError) -> StateError:
        said = str(error).replace(self._password, "***") if self._password else str(error)
        self._outage = None
        if isinstance(error, redis.AuthenticationError):
            return StateError(f"{self.name} refused the user or password in --state")
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            self._outage = outage = f"{self.name} does not answer: {said}"
            return OutageError(outage)
        if isinstance(error, redis.ReadOnlyError):
            self.client.connection_pool.disconnect(inuse_connections=False)  # its name may lead elsewhere by now
            return OutageError(f"{self.name} is a read-only replica; give --state the primary")
        if isinstance(error, redis.OutOfMemoryError):
            return DiskError(f"{self.name} is full, and nothing was stored; raise its `maxmemory`")
        reason = str(error).removeprefix("COLDRANK ")
        if reason == "fenced":
            return OutageError(f"{self.name}: this write outlasted its lock, and was not stored; send it again")
        if reason.startswith("WRONGTYPE"):
            reason = "damaged"
        return StateError(f"{self.name} {REFUSALS.get(reason, f'refused a command: {said}')}")


def _options(url: str) -> dict[str, Any]:
    """The client's own errors are dropped, since they quote the URL."""
    defaults = {
        "persistence": "aof",
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        # For a connection that broke. Every script is safe to send twice.
        "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),
    }
    try:
        parts = urlsplit(url)
        options: dict[str, Any] = defaults | parse_url(url)  # type: ignore[no-untyped-call]
        options |= {"protocol": 2, "decode_responses": False}
        persistence = options.pop("persistence")
        redis.ConnectionPool(**options).make_connection()  # which checks the options, and does not connect
        path = r"/[^@]+" if parts.scheme == "unix" else r"/?\d*"
        is_plain = re.fullmatch(path, parts.path) and "@" not in parts.query and not parts.fragment
        if is_plain and persistence in ("aof", "managed"):
            return options | {"persistence": persistence}
    except (ValueError, TypeError, redis.RedisError):
        pass
    raise SpecError(
        "--state: expected redis://[user:password@]host[:port][/database], the same with rediss://, or unix:///path, "
        "with only redis-py's options and persistence=managed after a `?`. "
        "Percent-encode any of @ / ? # & in a password"
    )
