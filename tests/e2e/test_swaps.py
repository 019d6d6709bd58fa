"""A MODELS folder, its commands, and a server that follows it."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import StoreError
from coldrank.live.opening import open_store
from coldrank.serving import Serving
from live_support import eventually, metric, writable
from support import coldrank


@pytest.fixture
def registry(tmp_path, bundles):
    registry = ModelRegistry.create(tmp_path / "models")
    registry.publish(bundles[0])
    return registry


def wait_for(client, bundle):
    version = Bundle(bundle).version
    eventually(lambda: client.get("/readyz").json()["model"] == version)


def test_each_request_is_answered_by_one_version_and_writes_stay(registry, bundles, tmp_path):
    expected, swapping = {}, True
    for bundle in bundles:
        with Ranker(bundle, device="cpu") as ranker:
            items = [{"item_id": 0, "price": 900}, *({"item_id": key} for key in range(1, 600))]
            expected[ranker.version] = pytest.approx(ranker.score(items=items).scores.tolist(), abs=1e-6)

    def check():
        reply = client.post("/score", json={"items": list(range(600)), "timeout_ms": 1e5}).raise_for_status().json()
        assert reply["scores"] == expected[reply["model"]]
        return reply["model"]

    with writable(registry.path, tmp_path / "state") as client, ThreadPoolExecutor(1) as pool:
        client.put("/items", json={"items": [{"item_id": 0, "price": 900}]}).raise_for_status()
        load = pool.submit(eventually, lambda: check() and not swapping)
        try:
            for turn in range(1, 6):
                registry.publish(bundles[turn % 2], keep=2)
                wait_for(client, bundles[turn % 2])
                assert check() == Bundle(bundles[turn % 2]).version
        finally:
            swapping = False
        load.result()
    assert registry.numbers() == [5, 6]


def test_a_broken_version_is_refused_until_it_is_whole(registry, bundles, tmp_path):
    shutil.copytree(bundles[1], registry.folder(2), ignore=shutil.ignore_patterns("pair.onnx"))
    with writable(registry.path, tmp_path / "state") as client:
        shutil.copytree(bundles[1], tmp_path / "damaged")
        (tmp_path / "damaged/user.onnx").write_bytes(b"half")
        (tmp_path / "damaged").rename(registry.folder(3))
        eventually(lambda: "user.onnx is damaged" in client.log())
        assert metric(client, "coldrank_refused_versions") == 2
        (registry.path / "models.json").write_text("{")
        eventually(lambda: "models.json is damaged" in client.log())
        assert (
            client.post("/score", json={"items": [1], "timeout_ms": 1e5}).json()["model"] == Bundle(bundles[0]).version
        )
        registry.unpin()
        shutil.copy(bundles[1] / "pair.onnx", registry.folder(2))
        wait_for(client, bundles[1])
        assert registry.roll_back() == 1
        wait_for(client, bundles[0])


def test_a_server_with_state_waits_for_a_folder_that_is_absent(bundles, tmp_path, monkeypatch):
    models = tmp_path / "models"
    steps = [lambda: ModelRegistry(models).publish(bundles[0]), models.mkdir, lambda: None]
    monkeypatch.setattr(
        "coldrank.serving.time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: steps.pop()())
    )
    with pytest.raises(StoreError, match="does not exist"):
        Serving(models, Ranker, None)
    serving = Serving(models, Ranker, open_store(tmp_path / "state"))
    assert (serving.version.ranker.version, steps) == (Bundle(bundles[0]).version, [])


def test_a_pinned_version_is_served_and_never_pruned(registry, bundles):
    registry.pin(Bundle(bundles[0]).version)
    for _ in range(3):
        registry.publish(bundles[1], keep=2)
    assert (registry.numbers(), registry.current()[0]) == ([1, 3, 4], 1)
    registry.unpin()
    assert (registry.current()[0], registry.roll_back(), registry.roll_back()) == (4, 3, 1)
    with pytest.raises(StoreError, match="no earlier version"):
        registry.roll_back()
    with pytest.raises(StoreError, match="no version '2'"):
        registry.pin("2")


def test_other_folders_are_left_alone(registry, bundles, run_path):
    with pytest.raises(StoreError, match="holds other files"):
        ModelRegistry.create(bundles[0])
    with pytest.raises(StoreError, match="not a bundle"):
        registry.publish(run_path)
    assert registry.numbers() == [1]


@pytest.mark.slow
def test_the_commands(bundles, tmp_path):
    models = tmp_path / "models"
    assert "not a MODELS folder" in coldrank("models", "list", models).stderr
    assert "as version 1" in coldrank("models", "publish", models, bundles[0]).stdout
    ModelRegistry(models).publish(bundles[1])
    assert "Pinned version 1" in coldrank("models", "rollback", models).stdout
    first, second = coldrank("models", "list", models).stdout.splitlines()
    assert (first.endswith("pinned  served"), "served" in second, Bundle(bundles[1]).version in second) == (
        True,
        False,
        True,
    )
    assert (coldrank("models", "pin", models, 2).returncode, ModelRegistry(models).pinned()) == (0, 2)
    assert (coldrank("models", "unpin", models).returncode, ModelRegistry(models).pinned()) == (0, None)
