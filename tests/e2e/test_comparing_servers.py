"""Splits and shadows on real servers."""

import httpx
import psutil
import pytest

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from live_support import eventually, metric
from support import serving

pytestmark = pytest.mark.slow


def test_new_workers_keep_each_user_on_their_version_without_the_folder(bundle_of, tmp_path):
    def models():
        """Over a connection each, so that the requests reach any worker."""
        with httpx.Client(base_url=client.base_url, headers={"connection": "close"}, trust_env=False) as fresh:
            requests = ({"user": {"user_id": f"u{user}"}, "items": [1], "timeout_ms": 1e5} for user in range(24))
            return [fresh.post("/score", json=request, timeout=120).json()["model"] for request in requests]

    registry = ModelRegistry.create(tmp_path / "models")
    ids = [Bundle(registry.folder(registry.publish(bundle_of(model)))).version for model in ("cold", "two-tower")]
    registry.split({"1": 50, "2": 50})
    with serving(registry.path, "--workers", 2, "--drain-s", 0) as client:
        before = models()
        assert set(before) == set(ids)
        assert metric(client, "coldrank_version_requests_total", number="2") == before.count(ids[1])
        registry.path.rename(tmp_path / "elsewhere")
        workers = [
            each for each in psutil.Process(client.process.pid).children() if "spawn_main" in str(each.cmdline())
        ]
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
        eventually(lambda: not any(each.is_running() for each in workers))
        assert models() == before
