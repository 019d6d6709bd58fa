"""Which device and libraries are really in use, and how to fix what is not."""

import importlib.util
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from coldrank.engines.base import Device, EngineOptions, described, usable_cores
from coldrank.errors import ColdrankError
from coldrank.extras import EXTRAS
from coldrank.native import library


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
    if builds:
        yield _cuda(options.device)
    for extra, packages in EXTRAS.items():
        absent = [package for package in packages if not _version(package)]
        state = f"lacks {', '.join(absent)}" if absent else ", ".join(f"{each} {_version(each)}" for each in packages)
        yield Finding(f"[{extra}]", state, f"install coldrank with its [{extra}] extra" if absent else "")
    if importlib.util.find_spec("torch"):
        yield _torch()
    if bundle and builds:
        yield _bundle(bundle, options)


def _cuda(device: Device) -> Finding:
    from coldrank.engines.session import probe_cuda

    try:
        probe_cuda()
    except ColdrankError as error:
        fix = "for a GPU: NVIDIA driver 580 or later, the [cuda] extra, and in Docker the NVIDIA Container Toolkit"
        return Finding("serving device", f"cpu ({error})", fix, device == "cuda")
    return Finding("serving device", "cuda: a matrix product ran on the CUDA provider")


def _torch() -> Finding:
    """Asked in a process of its own, since serving never imports torch unbidden."""
    question = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    answer = subprocess.run([sys.executable, "-P", "-c", question], capture_output=True, text=True, check=False)
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2]
        return Finding("training device", f"torch does not import: {cause}", "install torch again", fault=True)
    if name := answer.stdout.strip():
        return Finding("training device", f"cuda: {name}")
    return Finding("training device", "cpu", "for a GPU: an NVIDIA driver, and a CUDA build of torch")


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
