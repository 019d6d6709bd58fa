"""Our side of serving on a GPU, with real servers on a stand-in for the driver. No CUDA kernel runs here."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from coldrank import Ranker
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from live_support import eventually
from support import serving

STAND_IN = Path(__file__).with_name("stand_in_gpu")
COMMAND = [sys.executable, str(STAND_IN / "main.py")]
SMALL = ["--sub-batch", 200]  # a quick warm-up
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs Linux and cc")


class Gpu:
    def __init__(self, folder, driver):
        self.folder = folder
        self.env = {"LD_LIBRARY_PATH": str(driver), "GPU_FOLDER": str(folder), "GPU_CAPABILITY": "75"}
        self.env["GPU_CUDA"] = "13000"

    def serving(self, *arguments):
        return serving(*arguments, *SMALL, command=COMMAND, env=self.env)

    def run(self, *arguments):
        command = [*COMMAND, *map(str, arguments)]
        return subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, timeout=300)

    def lines(self, name):
        file = self.folder / name
        return [tuple(line.split()) for line in file.read_text().splitlines()] if file.exists() else []

    def processes(self):
        """Those that have opened a context."""
        return {int(pid) for call, pid, *_ in self.lines("calls") if call == "context"}

    def bytes_in_use(self):
        sizes = {(pid, address): int(size) for _, pid, address, size in self.lines("calls")}
        return sum(sizes.values())


@pytest.fixture
def gpu(built, tmp_path):
    def compile_driver(folder):
        folder.mkdir()
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", STAND_IN / "driver.c"], check=True)

    return Gpu(tmp_path, built("stand-in-driver", compile_driver))


def ask(client, **request):
    return client.post("/score", json={"items": [1, 2], "timeout_ms": 60_000} | request)


@pytest.mark.slow
def test_requests_of_any_size_use_only_warm_threads_and_sizes(gpu, bundle_path):
    with Ranker(bundle_path, device="cpu", engine="onnxruntime") as cpu, gpu.serving(bundle_path) as client:
        assert client.get("/model").json()["device"] == "cuda"
        warm, sample = gpu.lines("runs"), cpu.bundle.sample()
        shapes = [sample.item_ids[:count] for count in (1, 64, 65, 97, 200, 201, 1000)]
        shapes += [sample.items[:3], sample.items[:250], ["new", *sample.item_ids[:70]]]
        requests = [{"user": user, "items": items} for user, items in zip(sample.users, shapes, strict=False)]
        with ThreadPoolExecutor(6) as clients:
            for request, reply in zip(requests, clients.map(lambda each: ask(client, **each), requests), strict=True):
                assert reply.json()["scores"] == pytest.approx(cpu.score(**request).scores, abs=2e-3)
    used = gpu.lines("runs")[len(warm) :]
    assert len(used) > 2 * len(shapes)
    assert set(used) <= set(warm)
    assert len({thread for thread, name, _ in warm if name == "pair_scores"}) == 4


@pytest.mark.slow
def test_the_catalog_is_on_the_gpu_once_and_a_swap_frees_it(gpu, bundle_of, tmp_path):
    def size(model):
        return sum(table.nbytes for table in Bundle(bundle_of(model)).catalog().values())

    models = ModelRegistry.create(tmp_path / "models")
    models.publish(bundle_of("cold"))
    with gpu.serving(models.path) as client:
        assert gpu.bytes_in_use() == size("cold") != size("two-tower")

        (gpu.folder / "full").touch()  # the new version is refused, and does not go to the CPU
        models.publish(bundle_of("two-tower"))
        eventually(lambda: "the GPU has no room for a table" in client.log())
        assert (ask(client).status_code, client.get("/model").json()["model"]) == (200, "cold")

        (gpu.folder / "full").unlink()
        models.publish(bundle_of("two-tower"))
        eventually(lambda: gpu.bytes_in_use() == size("two-tower"))
        eventually(lambda: client.get("/model").json()["model"] == "two-tower")


@pytest.mark.slow
def test_a_fatal_error_makes_the_server_unready_and_ends_it_but_a_passing_one_does_not(gpu, bundle_path):
    with gpu.serving(bundle_path, "--drain-s", 60) as client:
        (gpu.folder / "error").write_text("out of memory")
        assert (ask(client).status_code, client.get("/readyz").status_code) == (500, 200)
        (gpu.folder / "error").unlink()
        assert ask(client).status_code == 200

        (gpu.folder / "failed").write_text("CUDA failure 700")
        refused = ask(client)
        assert (refused.status_code, client.get("/readyz").status_code) == (503, 503)
        assert "an illegal memory access (CUDA error 700)" in refused.json()["detail"]
        eventually(lambda: "Stopping, since the GPU has failed" in client.log())
        client.process.kill()  # rather than wait for it to drain


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_an_idle_server_exits_with_the_cause_and_only_its_workers_use_the_gpu(gpu, bundle_path, workers):
    with gpu.serving(bundle_path, "--workers", workers, "--drain-s", 0) as client:
        eventually(lambda: len([pid for pid in gpu.processes() if psutil.pid_exists(pid)]) == workers)
        assert (client.process.pid in gpu.processes()) == (workers == 1)
        (gpu.folder / "failed").touch()
        assert client.process.wait(60) == 1
        assert client.log().splitlines()[-1].startswith("error: ")
        assert "(CUDA error 700)" in client.log().splitlines()[-1]
        assert not [pid for pid in gpu.processes() if psutil.pid_exists(pid)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "error", "cause"),
    [
        ({"GPU_CAPABILITY": "70"}, None, "Stand-in 0 (compute capability 7.0) is too old for CUDA 13"),
        ({"GPU_CUDA": "12080"}, None, "the NVIDIA driver supports CUDA 12.8; install driver 580"),
        (
            {"GPU_CAPABILITY": "103"},
            "CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available for execution on the device",
            "no kernels for Stand-in 0 (compute capability 10.3); use --engine torch",
        ),
    ],
)
def test_an_unfit_gpu_is_named_and_auto_takes_the_cpu(gpu, bundle_path, card, error, cause):
    gpu.env |= card
    if error:
        (gpu.folder / "error").write_text(error)
    refused = gpu.run("serve", bundle_path, "--device", "cuda", "--port", 0)
    assert (refused.returncode, cause in refused.stderr, "Traceback" in refused.stderr) == (1, True, False)
    with gpu.serving(bundle_path) as client:
        assert (ask(client).status_code, client.get("/model").json()["device"]) == (200, "cpu")
        assert cause in client.log()
    assert bool(gpu.processes()) == bool(error)  # an old card or driver is never opened


@pytest.mark.slow
def test_doctor_runs_kernels_and_names_the_card(gpu):
    healthy = gpu.run("doctor", "--device", "cuda")
    assert "cuda: ONNX Runtime ran its kernels on Stand-in 0 (compute capability 7.5)" in healthy.stdout
    assert (healthy.returncode, len(gpu.lines("runs"))) == (0, 1)
    gpu.env["GPU_CAPABILITY"] = "60"
    faulty = gpu.run("doctor", "--device", "cuda")
    assert faulty.returncode == 1
    assert "FAULT: cpu (Stand-in 0 (compute capability 6.0) is too old" in faulty.stdout
