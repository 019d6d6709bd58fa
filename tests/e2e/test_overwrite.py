"""Whatever is done to the folder that a model was loaded from, the running model stays as it was."""

import gc
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from coldrank import Ranker
from coldrank.bundle import private
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.private import private_bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import StoreError
from coldrank.serving import Serving
from live_support import eventually
from support import serving

REQUEST = {"user": {"user_id": 7}, "items": list(range(1200)), "timeout_ms": 1e5}


def copy_over(bundle, other):
    shutil.copytree(other, bundle, dirs_exist_ok=True)


def truncate(bundle, _):
    for file in filter(Path.is_file, bundle.rglob("*")):
        os.truncate(file, 0)


def delete(bundle, _):
    shutil.rmtree(bundle)


@pytest.fixture
def other(bundle_of):
    return bundle_of("two-tower")


@pytest.fixture
def bundle(bundle_path, tmp_path):
    return shutil.copytree(bundle_path, tmp_path / "bundle", copy_function=shutil.copyfile)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The temporary folder of this process and of its children."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def copies(temporary):
    return list(temporary.glob("coldrank-bundles-*/*"))


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_a_ranker_outlives_its_bundle(bundle, other, engine):
    with Ranker(bundle, engine=engine) as ranker:
        before, sample = ranker.score(items=REQUEST["items"]).scores.tolist(), ranker.bundle.sample()
        for harm in (copy_over, truncate, delete):
            harm(bundle, other)
            assert (ranker.score(items=REQUEST["items"]).scores.tolist(), ranker.bundle.sample()) == (before, sample)


def test_a_version_that_is_in_use_can_be_opened_after_its_bundle_has_gone(bundle, temporary):
    first = private_bundle(bundle)
    delete(bundle, None)
    assert private_bundle(bundle, version=first.version).folder.path == first.folder.path


def test_a_server_outlives_its_bundle_and_leaves_nothing_behind(bundle, other, temporary):
    with serving(bundle, "--drain-s", 0) as client:
        before = client.post("/score", json=REQUEST).json()
        for harm in (copy_over, truncate, delete):
            harm(bundle, other)
            assert client.post("/score", json=REQUEST).json() == before
        assert client.get("/openapi.json").status_code == 200  # it reads the sample only now
    assert not copies(temporary)


def workers(client):
    with suppress(psutil.Error):
        return {each for each in psutil.Process(client.process.pid).children() if "spawn_main" in str(each.cmdline())}
    return set()


def mapped_catalog(worker):
    return {each.path for each in worker.memory_maps() if "/catalog/" in each.path}


def answer(client):
    with suppress(httpx.TransportError):
        return client.post("/score", json=REQUEST, headers={"connection": "close"}).json()


def replace_the_workers(client):
    old = workers(client)
    for worker in old:
        worker.kill()
    return eventually(lambda: len(new := workers(client) - old) == 2 and all(map(mapped_catalog, new)) and new)


@pytest.mark.slow
def test_new_workers_serve_the_same_model_from_the_same_memory(bundle, other, temporary):
    with serving(bundle, "--workers", 2, "--drain-s", 0) as client:
        before = answer(client)
        copy_over(bundle, other)
        first, second = replace_the_workers(client)
        assert eventually(lambda: answer(client)) == before
        assert eventually(lambda: mapped_catalog(first) == mapped_catalog(second))
    assert not copies(temporary)


@pytest.mark.slow
def test_new_workers_serve_a_version_whose_folder_has_gone(bundle, other, temporary, tmp_path):
    registry = ModelRegistry.create(tmp_path / "models")
    registry.publish(other)
    with serving(registry.path, "--workers", 2, "--drain-s", 0) as client:
        registry.publish(bundle)
        version = Bundle(bundle).version
        eventually(lambda: [copy.name[:12] for copy in copies(temporary)] == [version])  # the first one is let go
        before = answer(client)
        delete(registry.path, None)
        replace_the_workers(client)
        assert (eventually(lambda: answer(client)), before["model"]) == (before, version)


def test_deleting_the_served_version_changes_nothing_until_another_is_published(bundle, other, tmp_path):
    def served():
        follower.follow_models()
        return follower.version.ranker.version

    registry = ModelRegistry.create(tmp_path / "models")
    old, new = (Bundle(registry.folder(registry.publish(each))).version for each in (other, bundle))
    follower = Serving(registry.path, Ranker, None)
    for harm in (copy_over, truncate, delete):
        harm(registry.folder(2), other)
        assert served() == new
    assert (registry.publish(other), served()) == (2, old)  # the number is used again
    delete(registry.path, None)
    with pytest.raises(StoreError, match="not a MODELS folder"):
        served()
    assert (ModelRegistry.create(registry.path).publish(bundle), served()) == (1, new)


def test_a_copy_is_shared_and_goes_with_its_last_user(bundle, temporary):
    first, second = private_bundle(bundle), private_bundle(bundle)
    assert copies(temporary) == [first.folder.path] == [second.folder.path]
    assert first.folder.path.parent.stat().st_mode & 0o777 == 0o700
    del first
    gc.collect()
    assert second.sample().item_ids
    del second
    gc.collect()
    assert not copies(temporary)


def test_the_copy_of_a_killed_server_is_cleared_up(bundle, other, temporary):
    with serving(bundle) as client:
        client.process.kill()
    assert len(copies(temporary)) == 1
    opened = private_bundle(other)
    assert copies(temporary) == [opened.folder.path]


def test_a_damaged_bundle_is_refused_with_or_without_a_good_copy(bundle, temporary):
    opened = private_bundle(bundle)
    (bundle / "user.onnx").write_bytes(b"half")
    with pytest.raises(StoreError, match=f"{bundle}/user.onnx is damaged"):
        private_bundle(bundle)
    del opened
    gc.collect()
    with pytest.raises(StoreError, match=f"{bundle}/user.onnx is damaged"):
        private_bundle(bundle)
    assert not copies(temporary)


def test_an_unusable_temporary_folder_is_passed_over(bundle, tmp_path, monkeypatch):
    folders = [tmp_path / name for name in ("absent", "open", "good")]
    (shared := folders[1] / f"coldrank-bundles-{os.getuid()}").mkdir(parents=True)
    shared.chmod(0o777)
    monkeypatch.setattr(private, "_temporary_folders", lambda: folders)
    with pytest.raises(StoreError, match=r"other users can reach.*set TMPDIR"):
        private_bundle(bundle)
    folders[2].mkdir()
    assert private_bundle(bundle).folder.path.is_relative_to(folders[2])
    monkeypatch.setattr(private, "_LEFT_FREE", 2**60)
    with pytest.raises(StoreError, match="no room"):
        private_bundle(shutil.copytree(bundle, tmp_path / "again", copy_function=shutil.copyfile))
