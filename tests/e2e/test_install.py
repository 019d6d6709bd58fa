"""The wheel, installed outside the checkout with no extras."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from coldrank import Ranker
from support import serving

ROOT = Path(__file__).parents[2]


def run(*command, cwd, env=None):
    return subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=900)


@pytest.mark.slow
def test_the_wheel_serves_without_torch_and_names_the_extra_for_training(tmp_path, bundle_path, spec_path):
    """One test, since every worker that was handed a part of it would install the wheel again.

    It is built as in the images, with no C compiler, so zig compiles the core.
    """
    pip, python = [sys.executable, "-m", "pip"], tmp_path / "venv/bin/python"
    built = run(*pip, "wheel", "--no-deps", ROOT, cwd=tmp_path, env=os.environ | {"CC": "false"})
    assert built.returncode == 0, built.stderr
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path).check_returncode()
    wheel, pins = next(tmp_path.glob("*.whl")), ROOT / "constraints.txt"
    installed = run(*pip, "--python", python, "install", "--no-compile", "--constraint", pins, wheel, cwd=tmp_path)
    assert installed.returncode == 0, installed.stderr

    probe = (
        "import coldrank, importlib.util as u; print(u.find_spec('torch'), u.find_spec('duckdb'), coldrank.__file__)"
    )
    assert run(python, "-c", probe, cwd=tmp_path).stdout.startswith(f"None None {tmp_path}")

    command = python.with_name("coldrank")
    with (
        Ranker(bundle_path, device="cpu") as ranker,
        serving(bundle_path, "--device", "cpu", command=[command]) as http,
    ):
        assert http.get("/model").json()["native_path"] == ranker.engine.native_path is not None
        sample = ranker.bundle.sample()
        request = {"user": sample.users[0], "items": sample.item_ids[:50]}
        assert http.post("/score", json=request).json()["scores"] == pytest.approx(ranker.score(**request).scores)

    for arguments, advice in [
        (["train", spec_path, "-o", "run"], "[train] extra"),
        (["serve", bundle_path, "--engine", "torch", "--port", "0"], "pip install torch"),
    ]:
        refused = run(command, *arguments, cwd=tmp_path)
        assert refused.returncode == 1
        assert advice in refused.stderr
        assert "Traceback" not in refused.stderr


def test_the_pins_are_portable_and_satisfy_every_dependency():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[a-z0-9.]+", line)] == []
    pins = dict(line.split("==") for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for needed in map(Requirement, group):
            name = canonicalize_name(needed.name)
            if name != "coldrank":
                assert name in pins, f"{name} has no pin; run `make pins`"
                assert pins[name] in needed.specifier, f"{needed} rules out its pin; run `make pins`"
