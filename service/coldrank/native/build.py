"""Compile the scoring core: python -m coldrank.native.build

The package's build runs this file before any dependency is installed, so it imports only the standard library.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HOME = Path(__file__).parent
SOURCES = HOME / "src"
_FLAGS = "-std=gnu11 -O2 -funroll-loops -Wall -Wextra -Werror -fPIC -fvisibility=hidden -pthread"
_FLAGS += " -ffp-contract=fast -fno-math-errno"  # the second makes a square root one instruction, with no libm
_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = f"{_AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl"
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


class BuildError(Exception):
    """The core could not be compiled."""


class Unit(NamedTuple):
    """One compilation of a source file."""

    source: str
    defines: str = ""
    instructions: str = ""  # flags that let the compiler use an instruction set


def _kernels(isa: str, instructions: str) -> list[Unit]:
    return [Unit("steps.c", f"-DISA_{isa} -DKERNEL=steps_{isa}", instructions), _dense(isa, "fp32", instructions)]


def _dense(isa: str, precision: str, instructions: str, vnni: bool = False) -> Unit:
    name = f"{isa}vnni_{precision} -DWITH_VNNI" if vnni else f"{isa}_{precision}"
    return Unit("dense.c", f"-DISA_{isa} -DPRECISION_{precision} -DKERNEL={name}", instructions)


def units(architecture: str) -> list[Unit]:
    """Only the kernels get instruction-set flags, so the library loads on any CPU of its architecture."""
    plain = [Unit(file.name) for file in sorted(SOURCES.glob("*.c")) if file.name not in ("steps.c", "dense.c")]
    special = {
        "x86_64": [
            *_kernels("avx2", _AVX2),
            _dense("avx2", "int16", _AVX2),
            _dense("avx2", "int8", _AVX2),
            *_kernels("avx512", _AVX512),
            _dense("avx512", "int16", _AVX512),
            _dense("avx512", "bf16", f"{_AVX512} -mavx512bf16"),
            _dense("avx512", "int16", f"{_AVX512} -mavx512vnni", vnni=True),
            _dense("avx512", "int8", f"{_AVX512} -mavx512vnni", vnni=True),
        ],
        "aarch64": [*_kernels("neon", ""), _dense("neon", "int8", "-mcpu=cortex-a55")],
    }
    return plain + _kernels("portable", "") + special.get(architecture, [])


def this_architecture() -> str:
    machine = platform.machine().lower()
    return _ARCHITECTURES.get(machine, machine)


def library_path() -> Path:
    """The name holds a digest of the sources, so a library that was built from other sources is never loaded."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]"))))
    return HOME / f"core-{digest.hexdigest()[:12]}.so"


def _run(command: Sequence[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise BuildError(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")


def compile_units(compiler: Sequence[str], parts: Sequence[Unit], target: Path, link: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = [str(Path(folder, f"{number}.o")) for number in range(len(parts))]
        commands = [
            [*compiler, *f"{_FLAGS} {unit.defines} {unit.instructions}".split(), "-c", str(SOURCES / unit.source)]
            for unit in parts
        ]
        list(threads.map(lambda command, name: _run([*command, "-o", name]), commands, objects))
        _run([*compiler, *objects, *link, "-pthread", "-o", str(target)])


def system_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def needs_zig() -> bool:
    """Whether the system's compiler is absent or cannot build the core, on a machine that zig is made for."""
    if os.name != "posix" or this_architecture() not in _ARCHITECTURES.values():
        return False
    with tempfile.TemporaryDirectory() as folder:
        try:
            compile_units(system_compiler(), units(this_architecture()), Path(folder, "probe"), ["-shared"])
        except BuildError:
            return True
    return False


def zig_compiler() -> list[str]:
    """Left to itself, zig would compile every file for this very CPU."""
    return [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-g0"]


def build(folder: Path = HOME) -> Path:
    """Build the library with the system's compiler or else with the `ziglang` package."""
    if os.name != "posix":
        raise BuildError("the core needs Linux or macOS")
    target, problems = folder / library_path().name, []
    draft = target.with_name(f"{target.name}.{os.getpid()}.draft")
    for compiler in [system_compiler(), *([zig_compiler()] if importlib.util.find_spec("ziglang") else [])]:
        try:
            compile_units(compiler, units(this_architecture()), draft, ["-shared"])
        except BuildError as error:
            problems.append(str(error))
            continue
        draft.replace(target)
        for outdated in set(folder.glob("core-*.so")) - {target}:
            outdated.unlink(missing_ok=True)
        return target
    raise BuildError("\n".join([*problems, "Install a C compiler, or `pip install ziglang`."]))


if __name__ == "__main__":
    try:
        print(build())
    except BuildError as failure:
        sys.exit(f"error: {failure}")
