"""Installing outside the checkout, as a user does, and what the package asks for."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from coldrank import Ranker
from support import serving

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OUTSIDE = {"PYTHONPATH": ""}  # so that nothing is found in the checkout


def run(*command, cwd, env=None):
    env = os.environ | OUTSIDE | (env or {})
    return subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=900)


def succeed(*command, cwd, env=None):
    done = run(*command, cwd=cwd, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def committed_copy(folder):
    """A repository of the checkout's files as they are now, without those that git ignores."""
    for name in succeed("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message", "The checkout"]):
        succeed("git", *command, cwd=folder)
    return folder


def assert_serves_natively(command, bundle):
    with (
        Ranker(bundle, device="cpu") as ranker,
        serving(bundle, "--device", "cpu", "--drain-s", 0, command=[command], env=OUTSIDE) as http,
    ):
        served, sample = http.get("/model").json(), ranker.bundle.sample()
        assert (served["engine"], served["native_path"]) == ("native", ranker.engine.native_path)
        request = {"user": sample.users[0], "items": sample.item_ids[:50]}
        scores = http.post("/score", json=request | {"timeout_ms": 60_000}).json()["scores"]
        assert scores == pytest.approx(ranker.score(**request).scores, abs=2e-3)


@pytest.mark.slow
def test_from_a_wheel_and_from_a_git_url_it_trains_and_serves_natively(tmp_path, bundle_path, spec_path):
    """One test, since each part of it would otherwise install the dependencies again.

    The wheel is built as in the images, with no C compiler, so zig compiles its core.
    """
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("it needs git, and a clone")
    source, python = committed_copy(tmp_path / "source"), tmp_path / "venv/bin/python"
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path, env={"CC": "false"})
    succeed(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    wheel, command = next(tmp_path.glob("*.whl")), python.with_name("coldrank")
    pip = [sys.executable, "-m", "pip", "--python", python]

    def install(requirement):
        succeed(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement, cwd=tmp_path)
        found = succeed(python, "-c", "import coldrank; print(coldrank.__file__)", cwd=tmp_path)
        assert found.startswith(str(tmp_path / "venv"))

    install(wheel)
    probe = "from importlib.util import find_spec; print(find_spec('torch'), find_spec('duckdb'))"
    assert succeed(python, "-c", probe, cwd=tmp_path).split() == ["None", "None"]
    assert_serves_natively(command, bundle_path)
    for arguments, advice in [
        (["train", spec_path, "-o", "run"], "[train] extra"),
        (["serve", bundle_path, "--engine", "torch", "--port", "0"], "pip install torch"),
    ]:
        refused = run(command, *arguments, cwd=tmp_path)
        assert (refused.returncode, advice in refused.stderr, "Traceback" in refused.stderr) == (1, True, False)

    install(f"{wheel}[train]")
    succeed(command, "train", spec_path, "--quick", "-o", "run", cwd=tmp_path)
    succeed(command, "export", "run", "-o", "bundle", cwd=tmp_path)
    assert_serves_natively(command, tmp_path / "bundle")

    succeed(*pip, "uninstall", "--yes", "coldrank", cwd=tmp_path)
    assert not list((tmp_path / "venv").rglob("core-*.so"))
    install(f"coldrank[train] @ git+file://localhost{source}")  # an older pip wants a host in the URL
    shutil.rmtree(source)
    succeed(command, "train", spec_path, "--quick", "-o", "run-from-git", cwd=tmp_path)
    assert_serves_natively(command, tmp_path / "bundle")


def pins_in(file):
    lines = [line for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[a-z0-9.]+", line)] == []
    return dict(line.split("==") for line in lines)


def assert_pinned(requirements):
    pins = pins_in("constraints.txt") | pins_in("docker/nvidia.txt")
    for needed in map(Requirement, requirements):
        name = canonicalize_name(needed.name)
        if name != "coldrank":
            assert name in pins, f"{name} has no pin; run `make pins`"
            assert pins[name] in needed.specifier, f"{needed} rules out its pin; run `make pins`"


def test_the_pins_are_portable_and_satisfy_every_dependency():
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        assert_pinned(group)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the Linux build of ONNX Runtime")
def test_every_nvidia_library_that_onnx_runtime_asks_for_is_pinned():
    needed = [each for each in distribution("onnxruntime-gpu").requires if each.startswith("nvidia-")]
    assert len(needed) >= 4
    assert_pinned(needed)


@pytest.mark.parametrize(
    ("system", "machine", "has_cuda"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("linux", "ppc64le", False),
        ("darwin", "arm64", False),
        ("darwin", "x86_64", False),
        ("win32", "AMD64", True),
        ("win32", "ARM64", False),
    ],
)
def test_each_platform_gets_one_onnx_runtime_and_cuda_where_there_is_any(system, machine, has_cuda):
    def names(requirements):
        platform = {"sys_platform": system, "platform_machine": machine}
        return {each.name for each in map(Requirement, requirements) if each.marker and each.marker.evaluate(platform)}

    runtimes = {name for name in names(PROJECT["dependencies"]) if name.startswith("onnxruntime")}
    assert runtimes == {"onnxruntime-gpu" if has_cuda else "onnxruntime"}
    assert names(PROJECT["optional-dependencies"]["cuda"]) == (
        {"onnxruntime-gpu", "nvidia-cublas"} if has_cuda else set()
    )
