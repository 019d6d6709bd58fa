"""The peers: their environments, their servers, and requests in the form that each takes."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import orjson
from peers.flat import FlatModel
from reference import build

from coldrank.bench.generator import LOOPBACK
from coldrank.bench.server import Server, running
from coldrank.errors import ColdrankError

SOURCES = Path(__file__).resolve().with_name("peers")
INFER = "/v2/models/flat/infer"


def _install(home: Path, requirements: Path, pip: list[str | Path]) -> None:
    installed = home / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        done = subprocess.run([*pip, "-r", requirements], capture_output=True)
        if done.returncode:
            raise ColdrankError(f"cannot install {requirements}:\n{done.stderr.decode(errors='replace')[-1000:]}")
        installed.write_text(requirements.read_text())


def environment(folder: Path, name: str) -> Path:
    """The `bin` folder of a virtual environment with exactly the packages of `peers/<name>.txt`."""
    home = folder / "envs" / name
    if not (home / "bin/pip").exists():
        venv.create(home, with_pip=True, symlinks=True)
    _install(home, SOURCES / f"{name}.txt", [home / "bin/python", "-m", "pip", "install"])
    return home / "bin"


def openvino_packages(folder: Path) -> Path:
    """A folder to add to this environment's path, since OpenVINO runs behind our own front."""
    home, requirements = folder / "envs/openvino", SOURCES / "openvino.txt"
    _install(home, requirements, [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", home])
    return home


def flat_model(folder: Path, *, rebuild: bool = False) -> Path:
    if rebuild or not (folder / "flat/layout.json").exists():
        from flat_export import write_flat

        write_flat(folder / "flat")
    return folder / "flat"


def _variables(folder: Path, threads: int) -> dict[str, str]:
    """MLServer and FastAPI report nothing unless an exporter is named, so none is inherited."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "MLSERVER_"))}
    own = {"PYTHONPATH": str(SOURCES), "FLAT_MODEL": str(flat_model(folder)), "FLAT_THREADS": str(threads)}
    return inherited | own | {"ORT_DISABLE_TELEMETRY": "1"}


def plain(folder: Path, workers: int, threads: int) -> AbstractContextManager[Server]:
    command = [str(environment(folder, "plain") / "uvicorn"), "plain_app:app", "--no-access-log"]
    command += [f"--host={LOOPBACK}", "--port=0", f"--workers={workers}", "--timeout-worker-healthcheck=60"]
    return running(command, env=_variables(folder, threads))


@contextmanager
def mlserver(folder: Path, workers: int, threads: int) -> Iterator[Server]:
    """With no workers, the model runs in the server's own process. Metrics, compression and request logs are off."""
    with tempfile.TemporaryDirectory() as home:
        settings = {
            "host": LOOPBACK,
            "http_port": 0,
            "grpc_port": 0,
            "parallel_workers": workers,
            "debug": False,
            "gzip_enabled": False,
            "metrics_endpoint": None,
            "metrics_dir": f"{home}/metrics",
            "environments_dir": f"{home}/environments",
        }
        model = {"name": "flat", "implementation": "mlserver_model.Flat"}
        for name, document in (("settings", settings), ("model-settings", model)):
            Path(home, f"{name}.json").write_text(json.dumps(document))
        command = [str(environment(folder, "mlserver") / "mlserver"), "start", home]
        with running(command, "/v2/models/flat/ready", _variables(folder, threads)) as server:
            yield server


def openvino(folder: Path, flags: str) -> AbstractContextManager[Server]:
    command = [sys.executable, str(SOURCES / "openvino_server.py"), "serve", str(build(folder, "cold")), *flags.split()]
    variables = {"PYTHONPATH": str(openvino_packages(folder))}
    return running([*command, "--device=cpu", f"--host={LOOPBACK}", "--port=0"], env=os.environ | variables)


def as_tensors(model: FlatModel, body: bytes) -> bytes:
    """A request with items as rows, encoded and written in the Open Inference Protocol's JSON."""
    request = orjson.loads(body)
    inputs: list[dict[str, object]] = [
        {"name": name, "shape": each.shape, "datatype": "FP32" if "ranks" in name else "INT32", "data": each.ravel()}
        for name, each in model.encode(request["user"], request["items"]).items()
    ]
    inputs.append({"name": "top_k", "shape": [1], "datatype": "INT32", "data": [request["top_k"]]})
    return orjson.dumps({"inputs": inputs}, option=orjson.OPT_SERIALIZE_NUMPY)
