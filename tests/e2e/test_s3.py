"""Logs and a MODELS folder in S3, against a real MinIO."""

import gzip
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import SpecError, StoreError
from coldrank.live.export.bucket import export_to_s3
from coldrank.s3 import ConflictError, S3OutageError, S3Path
from coldrank.serving import Serving
from coldrank.spec import load_spec
from coldrank_training.data.paths import find_files, partitions
from coldrank_training.online import gate
from coldrank_training.online.learner import Learner
from coldrank_training.online.settings import Settings
from coldrank_training.online.state import Record
from docs_support import run_examples
from live_support import Live, event, eventually, learner_process, taste, writable
from s3_support import SECRET, Minio

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    return minio.new_bucket(monkeypatch)


@pytest.fixture
def registry(bucket, bundles):
    registry = ModelRegistry.create(f"{bucket}/models")
    registry.publish(bundles[0])
    return registry


def uploads(minio):
    return {key.split("/")[2] for key in minio.names() if key.startswith("models/versions/")}


def follower(registry):
    return Serving(registry.location, partial(Ranker, device="cpu", threads=1), None)


def test_publishers_at_one_moment_get_different_numbers(bucket, bundles, minio):
    def publish(turn):
        return ModelRegistry.create(f"{bucket}/models").publish(bundles[turn % 2], keep=9)

    with ThreadPoolExecutor(4) as pool:
        numbers = list(pool.map(publish, range(4)))
    registry = ModelRegistry(f"{bucket}/models/")
    assert (sorted(numbers), len(uploads(minio))) == ([1, 2, 3, 4], 4)
    assert [Bundle(registry.folder(number)).version for number in numbers] == [Bundle(b).version for b in bundles * 2]


def test_a_split_that_overtakes_a_publisher_keeps_its_versions(registry, bundles, minio, monkeypatch):
    registry.publish(bundles[1])
    replace = S3Path.replace

    def overtaken(path, body, tag):
        monkeypatch.setattr(S3Path, "replace", replace)
        ModelRegistry(registry.location).split({"1": 50, "2": 50})
        replace(path, body, tag)

    monkeypatch.setattr(S3Path, "replace", overtaken)
    assert (registry.publish(bundles[0], keep=2), registry.numbers(), registry.in_service()) == (3, [1, 2, 3], [1, 2])
    registry.unpin()
    registry.publish(bundles[0], keep=2, base=2)
    assert (registry.numbers(), len(uploads(minio))) == ([2, 3, 4], 3)
    assert (registry.folder(4).parent / "000002/manifest.json").exists()


def test_a_write_that_is_sent_twice_publishes_once(registry, bundles, monkeypatch):
    replace = S3Path.replace
    monkeypatch.setattr(S3Path, "replace", lambda *arguments: [replace(*arguments) for _ in range(2)])
    assert (registry.publish(bundles[1]), registry.numbers()) == (2, [1, 2])
    with pytest.raises(ConflictError):
        replace(S3Path.parse(registry.location) / "models.json", b"{}", None)


def test_a_half_uploaded_version_is_never_served_and_is_cleared_away(registry, bundles, minio, monkeypatch):
    serving, upload = follower(registry), S3Path.upload

    def cut_short(path, file):
        if file.name == "pair.onnx":
            raise S3OutageError("the connection broke")
        upload(path, file)

    with monkeypatch.context() as patch, pytest.raises(S3OutageError):  # noqa: PT012
        patch.setattr(S3Path, "upload", cut_short)
        registry.publish(bundles[1])
    serving.follow_models()
    assert (registry.numbers(), serving.routing.number, len(uploads(minio))) == ([1], 1, 2)
    assert (registry.publish(bundles[1]), len(uploads(minio))) == (2, 3)  # it might still be under way
    monkeypatch.setattr("coldrank.bundle.s3_models.ABANDONED_SECONDS", 0)
    assert (registry.publish(bundles[1]), len(uploads(minio))) == (3, 3)


def test_a_version_that_was_damaged_in_the_bucket_is_refused(registry, bundles, minio):
    serving = follower(registry)
    registry.publish(bundles[1])
    minio.put(next(key for key in minio.names() if Bundle(bundles[1]).version in key and "pair.onnx" in key), b"half")
    serving.follow_models()
    assert (serving.routing.number, list(serving.refused)) == (1, [2])
    with pytest.raises(StoreError, match=r"s3://.*/pair.onnx is damaged"):
        registry.pin("2")


def test_wrong_places_and_keys_get_a_clear_error(bucket, minio, monkeypatch):
    minio.put("logs/day.csv", b"click\n1\n")
    with pytest.raises(StoreError, match="holds other files"):
        ModelRegistry.create(f"{bucket}/logs")
    with pytest.raises(StoreError, match=f"{bucket}/log is not a MODELS folder"):
        ModelRegistry(f"{bucket}/log")
    with pytest.raises(StoreError, match="NoSuchBucket"):
        ModelRegistry.create(f"{bucket}x/models")
    with pytest.raises(SpecError, match="expected s3://BUCKET/PATH") as refusal:
        ModelRegistry(f"s3://key:{SECRET}@bucket/models")
    assert SECRET not in str(refusal.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    with pytest.raises(StoreError, match="SignatureDoesNotMatch"):
        ModelRegistry.create(f"{bucket}/models")


def test_a_prefix_or_a_glob_means_what_it_does_on_a_disk(bucket, minio, tmp_path):
    names = ["log/day=1/a b.csv", "log/day=2/é.csv.gz", "log/_SUCCESS", "log/.tmp/x.csv", "log2/x.csv", "log[1].csv"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(gzip.compress(name.encode()))
        minio.put(name, (tmp_path / name).read_bytes())
    minio.put("log/day=3/", b"")
    counts = []
    for pattern in ("log", "log/", "log/*", "log*/**/*.csv", "log/day=1/a b.csv", "log[1].csv", "lo", "."):
        local, *remote = (
            [(file.read_bytes(), partitions(file)) for file in find_files(*arguments)]
            for arguments in ((tmp_path, pattern), (tmp_path, f"{bucket}/{pattern}"), (Path(bucket), pattern))
        )
        assert remote == [local, local]
        counts.append(len(local))
    assert counts == [2, 2, 2, 2, 1, 1, 0, 4]
    minio.put("log[1].csv", b"changed")
    assert find_files(Path(bucket), "log[1].csv")[0].read_bytes() == b"changed"


def test_servers_and_a_learner_go_on_through_an_outage(registry, run_path, minio, tmp_path):
    def served():
        return client.post("/score", json={"items": [1], "timeout_ms": 1e5}).raise_for_status().json()["model"]

    state, log = tmp_path / "state", tmp_path / "log"
    options = "--label-window", 0, "--every", 0, "--learning-rate", 0.001
    with (
        writable(registry.location, state) as client,
        log.open("w") as output,
        learner_process(run_path, state, registry.location, *options, stderr=output) as learner,
    ):
        first = served()
        eventually(lambda: "Learning from" in log.read_text() or learner.poll())
        with minio.killed():
            eventually(lambda: "cannot reach s3://" in client.log() and "cannot reach s3://" in log.read_text())
            client.post("/feedback", json={"events": [*taste(3000), event("last", at=3000)]}).raise_for_status()
            assert (served(), client.get("/readyz").status_code) == (first, 200)
        eventually(lambda: served() == registry.current()[1].version != first or learner.poll() is not None)
        assert (served() != first, learner.poll()) == (True, None), log.read_text()


def test_deltas_are_served_and_a_learner_without_its_files_loses_no_count(registry, run_path, tmp_path, monkeypatch):
    def learn(prefix):
        live.send(*taste(400, prefix))
        assert learner.round()

    monkeypatch.setattr(gate, "compare", lambda *_, **__: gate.Verdict(None, Record().evidence))
    live = Live(registry.folder(1), tmp_path / "state")
    settings = Settings(label_window=0, full_every=10**6, keep_hours=0)
    learner = Learner(run_path, live.store, registry, settings)
    learn("a")
    learn("b")
    assert registry.listing().bases == {3: 2}
    for number in (2, 3):
        shutil.rmtree(registry.folder(number))  # as on another machine
    assert follower(registry).version.ranker.bundle.base.version == registry.summary(2).id

    assert next(live.store.batches(0)).start > 0
    shutil.rmtree(registry.workspace)
    learner = Learner(run_path, live.store, registry, settings)
    learn("c")
    swapped = Live(registry.folder(4), tmp_path / "state")
    assert [swapped.inputs(user) for user in range(30)] == [live.inputs(user) for user in range(30)]


def test_feedback_is_exported_once_to_a_prefix(bucket, minio, bundles, tmp_path):
    import pyarrow.parquet as pq

    live, exported = Live(bundles[0], tmp_path / "state"), []
    for names in (["a", "b"], [], ["c"]):
        if names:
            live.send(*map(event, names))
        exported.append(export_to_s3(live.store, Path(f"{bucket}/feedback")).file is not None)
    found = [pq.read_table(file)["event_id"].to_pylist() for file in find_files(Path(), f"{bucket}/feedback")]
    assert (exported, found) == ([True, False, True], [["a", "b"], ["c"]])
    assert export_to_s3(live.store, Path(f"{bucket}/all.parquet")).tally.rows == 3
    minio.put("mine.parquet", b"not an export")
    with pytest.raises(StoreError, match="is no export"):
        export_to_s3(live.store, Path(f"{bucket}/mine.parquet"))
    assert "all.parquet" in minio.names()


def test_the_page(bucket, minio, spec_path, tmp_path):
    import pyarrow.parquet as pq

    table = pq.read_table(spec_path.with_name("log-000.parquet"))
    for day, start in enumerate((0, 1500, 3000), 1):
        pq.write_table(table.slice(start, 1500), tmp_path / "part")
        minio.put(f"{'log' if day < 3 else 'later'}/{day}.parquet", (tmp_path / "part").read_bytes())
    printed = run_examples(
        "docs/s3.md", tmp_path, env={"BUCKET": minio.bucket}, skip=["AWS_ACCESS_KEY_ID=", "redis://"]
    )
    assert load_spec(tmp_path / "spec.yaml").data.train_paths == (f"{bucket}/log",)
    assert ModelRegistry(f"{bucket}/models").current()[1].version in printed[-1]
    assert pq.read_table(find_files(Path(bucket), "scores.parquet")[0]).num_rows == 1500
    assert not list(tmp_path.glob("s3*"))
