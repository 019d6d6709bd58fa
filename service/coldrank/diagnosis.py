"""Which device and libraries are really in use, and how to fix what is not."""

import importlib.util
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from coldrank.engines.base import Device, EngineOptions, described, usable_cores
from coldrank.errors import ColdrankError, DeviceError
from coldrank.extras import EXTRAS
from coldrank.native import library

_FOR_A_GPU = "for a GPU: NVIDIA driver 580 or later, the [cuda] extra, and in Docker the NVIDIA Container Toolkit"
_ASK_TORCH = """
from coldrank.engines.torch.cuda import probe_cuda
from coldrank.errors import DeviceError
try:
    print("yes", probe_cuda())
except DeviceError as error:
    print("no", error)
"""


class Finding(NamedTuple):
    subject: str
    state: str
    fix: str = ""
    fault: bool = False  # as opposed to an optional part that is absent


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def diagnose(bundle: Path | None, options: EngineOptions) -> Iterator[Finding]:
    yield Finding("coldrank", f"{version('coldrank')}, Python {platform.python_version()}, {platform.platform()}")
    yield Finding("cores", f"{usable_cores()} usable")
    if library.core is None:
        yield Finding("native engine", f"{library.problem}, so a CPU scores on ONNX Runtime", library.REMEDY, True)
    else:
        yield Finding("native engine", f"paths on this CPU, fastest first: {', '.join(library.paths())}")
    builds = [f"{name} {found}" for name in ("onnxruntime", "onnxruntime-gpu") if (found := _version(name))]
    repair = "pip uninstall onnxruntime onnxruntime-gpu, then install coldrank again"
    broken = len(builds) != 1
    yield Finding("ONNX Runtime", " and ".join(builds) or "not installed", repair if broken else "", broken)
    if options.engine == "torch":
        yield _serving_device(options.device, _probe_torch, "torch")
    elif builds:
        from coldrank.engines.session import probe_cuda

        yield _serving_device(options.device, probe_cuda, "ONNX Runtime")
    for extra, packages in EXTRAS.items():
        absent = [package for package in packages if not _version(package)]
        state = f"lacks {', '.join(absent)}" if absent else ", ".join(f"{each} {_version(each)}" for each in packages)
        yield Finding(f"[{extra}]", state, f"install coldrank with its [{extra}] extra" if absent else "")
    if importlib.util.find_spec("torch"):
        yield _training_device()
    if bundle and builds:
        yield _bundle(bundle, options)


def _serving_device(device: Device, probe: Callable[[], object], engine: str) -> Finding:
    try:
        return Finding("serving device", f"cuda: {engine} ran its kernels on {probe()}")
    except DeviceError as error:
        return Finding("serving device", f"cpu ({error})", _FOR_A_GPU, device == "cuda")


def _training_device() -> Finding:
    try:
        return Finding("training device", f"cuda: torch ran its kernels on {_probe_torch()}")
    except DeviceError as error:
        if isinstance(error.__cause__, subprocess.CalledProcessError):
            return Finding("training device", str(error), "install torch again", fault=True)
        return Finding("training device", f"cpu ({error})", "for a GPU: an NVIDIA driver, and a CUDA build of torch")


def _probe_torch() -> str:
    """In a process of its own, since serving never imports torch unbidden."""
    try:
        answer = subprocess.run([sys.executable, "-P", "-c", _ASK_TORCH], capture_output=True, text=True, check=True)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2] or f"its process ended with status {error.returncode}"
        raise DeviceError(f"torch does not work: {cause}") from error
    works, _, said = answer.stdout.strip().partition(" ")
    if works != "yes":
        raise DeviceError(said)
    return said


def _bundle(path: Path, options: EngineOptions) -> Finding:
    from coldrank.ranker import Ranker

    try:
        with Ranker(path, **options.model_dump()) as ranker:
            ranker.warm_up()
    except ColdrankError as error:
        return Finding("bundle", str(error), fault=True)
    card = ranker.bundle.card
    return Finding(
        "bundle", f"{card.model} {ranker.version} in {card.precision}, scored with {described(ranker.engine)}"
    )
