"""Load tests with locust.

Importing locust patches the standard library for gevent, so `run_locust` keeps it in a process of its own, and only
a locustfile should ask for `ScoreUser`.
"""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from coldrank.errors import ColdrankError, SpecError
from coldrank.spec import Strict

_SPARE_SECONDS = 120


class LocustResult(Strict):
    """Locust is closed-loop: this is the rate that its users reached, and the times that they saw."""

    qps: float  # of requests that succeeded
    p50_ms: float
    p99_ms: float
    requests: int
    failures: int


def run_locust(url: str, bundle: Path, *, candidates: int = 1000, users: int = 8, seconds: int = 5) -> LocustResult:
    """Run locust headless against the server at `url`, with requests drawn from `bundle`."""
    if find_spec("locust") is None:
        raise ColdrankError("a load test needs locust; install coldrank with its [load] extra")
    if users < 1 or seconds < 1:
        raise SpecError(f"a load test needs at least one user and one second, got {users} and {seconds}")
    with tempfile.TemporaryDirectory(prefix="coldrank-locust-") as folder:
        flags = {
            "locustfile": Path(__file__).with_name("user.py"),
            "host": url,
            "bundle": Path(bundle).resolve(),
            "candidates": candidates,
            "users": users,
            "spawn-rate": users,
            "run-time": f"{seconds:.0f}s",
            "json-file": "stats",
            "loglevel": "ERROR",
        }
        command = [sys.executable, "-m", "locust", "--headless", "--only-summary"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        try:
            done = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds + _SPARE_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            raise ColdrankError(f"locust did not finish within {error.timeout:g} s") from error
        written = Path(folder, "stats.json")
        entries = json.loads(written.read_bytes()) if written.exists() else []
    if not entries:
        said = done.stderr.decode(errors="replace").splitlines()
        reason = next((line.removeprefix("error: ") for line in said if line.startswith("error: ")), None)
        raise ColdrankError(f"locust finished no request: {reason or f'it ended with status {done.returncode}'}")
    return _result(entries[0])


def _result(entry: dict[str, Any]) -> LocustResult:
    times = np.repeat([float(ms) for ms in entry["response_times"]], list(entry["response_times"].values()))
    p50, p99 = np.percentile(times, [50, 99])
    requests, failures = entry["num_requests"], entry["num_failures"]
    qps = (requests - failures) / (entry["last_request_timestamp"] - entry["start_time"])
    return LocustResult(qps=qps, p50_ms=p50, p99_ms=p99, requests=requests, failures=failures)


def __getattr__(name: str) -> Any:
    if name == "ScoreUser":
        from coldrank.bench.locust.user import ScoreUser

        return ScoreUser
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
