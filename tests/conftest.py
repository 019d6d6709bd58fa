"""Fixtures that are built once and shared by all workers. Treat them as read-only.

Set COLDRANK_TEST_CACHE to a folder to keep them between runs, and empty it when training or export changes.
"""

import gc
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from coldrank import garbage
from support import train_quickly, write_small_log

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the cores go to pytest's workers
os.environ["COLDRANK_TIMEOUT_MS"] = "60000"  # or any server that a test starts would shed requests on a busy machine
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and its children would too

# Every run tries the same examples, however long they take. `--hypothesis-profile default` draws new ones.
settings.register_profile("repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("repeatable")


def pytest_collection_finish():
    gc.freeze()
    garbage.start_up()


@pytest.fixture(autouse=True)
def few_open_files():
    """A bundle's mapped files stay open while a cycle holds it. Many systems allow 1,024, and so does `select`."""
    if psutil.Process().num_fds() > 600:
        gc.collect()


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """`built(name, make)` calls `make(path)` once, and returns the path."""
    base = tmp_path_factory.getbasetemp()
    root = Path(os.environ.get("COLDRANK_TEST_CACHE") or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base))
    root.mkdir(parents=True, exist_ok=True)

    def once(name, make):
        path, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(path, ignore_errors=True)
                make(path)
                done.touch()
        return path

    return once


@pytest.fixture(scope="session")
def spec_path(built):
    """The spec of a small simulated log, beside its files."""
    return built("data", write_small_log) / "spec.yaml"


@pytest.fixture(scope="session")
def run_of(built, spec_path):
    """`run_of(model)` is the path of a run on that log."""
    return lambda model: built(f"{model}-run", lambda path: train_quickly(spec_path, model).save(path))


@pytest.fixture(scope="session")
def bundle_of(built, run_of):
    """`bundle_of(model, precision)` is the path of that run's bundle."""

    def export(model, precision, path):
        from coldrank_training.run import Run

        Run.load(run_of(model)).export(path, precision)

    return lambda model, precision="fp16": built(f"{model}-{precision}", lambda path: export(model, precision, path))


@pytest.fixture(scope="session")
def run_path(run_of):
    return run_of("cold")


@pytest.fixture(scope="session")
def bundle_path(bundle_of):
    return bundle_of("cold")


@pytest.fixture(scope="session")
def bundles(bundle_of):
    """Two models of one log."""
    return [bundle_of("cold"), bundle_of("two-tower")]


@pytest.fixture(scope="session")
def real_data():
    if "COLDRANK_DATA" not in os.environ:
        pytest.skip("COLDRANK_DATA does not name the folder with the real data sets")
    return Path(os.environ["COLDRANK_DATA"]).resolve()
