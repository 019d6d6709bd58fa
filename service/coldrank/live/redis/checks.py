"""Whether a Redis can be trusted with acknowledged writes."""

import logging
from typing import Any

import redis

from coldrank.errors import StateError
from coldrank.live.redis.link import NO_AOF, Link

log = logging.getLogger("coldrank")


def check_server(link: Link) -> None:
    """All that is refused comes from INFO, since a managed Redis often forbids CONFIG."""
    with link.calling() as client:
        info = client.info()
        try:
            syncing = client.config_get("*appendfsync*")
        except redis.ResponseError:
            syncing = {}
    if fault := _fault(info, link.needs_aof):
        raise StateError(f"{link.name} {fault}")
    if not info.get("aof_enabled"):
        log.warning("%s keeps no append-only file, so writes are only as safe as its service makes them", link.name)
    elif (syncing.get("appendfsync"), syncing.get("no-appendfsync-on-rewrite", "no")) != ("always", "no"):
        log.warning(
            "%s %s, so a power cut there may lose the last acknowledged writes. "
            "Set `appendfsync always` and `no-appendfsync-on-rewrite no`",
            link.name,
            "does not sync every write to disk" if syncing else "does not say whether it syncs every write to disk",
        )


def _fault(info: dict[str, Any], needs_aof: bool) -> str | None:
    version, policy = str(info.get("redis_version", 0)), info.get("maxmemory_policy", "")
    if int(version.partition(".")[0]) < 7:
        return f"is version {version}; use 7.0 or later"
    if info.get("cluster_enabled"):
        return "is in cluster mode; use a single primary"
    if info.get("role") != "master":
        return "is a read-only replica; give --state the primary"
    if needs_aof and not info.get("aof_enabled"):
        return NO_AOF
    if policy.startswith("allkeys"):  # the volatile ones can evict only the lock, and a write checks that it has that
        return f"has `maxmemory-policy {policy}`, so it would drop acknowledged writes; set it to `noeviction`"
    return None
