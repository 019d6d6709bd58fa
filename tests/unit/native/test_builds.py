"""The core built in other ways: with sanitizers, with AVX-512 emulated, and for Arm."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from coldrank.native.build import SOURCES, Unit, compile_units, this_architecture, units
from native import plans

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
SANITIZED = ["gcc", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AVX512 = ["avx512vnni-int8", "avx512vnni-int16", "avx512-bf16", "avx512-int16", "avx512-fp32"]


def require(*programs):
    if sys.platform != "linux" or this_architecture() != "x86_64" or not all(map(shutil.which, programs)):
        pytest.skip(f"this needs Linux on x86-64, with {' and '.join(programs)}")


def run_with_sanitizers(parts, library, *arguments):
    """What pytest prints."""
    compile_units(
        SANITIZED,
        [unit._replace(instructions=f"{unit.instructions} -O1 -fno-unroll-loops") for unit in parts],
        library,
        ["-shared"],
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    env = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, HERE / "with_core.py", library, "-q", "-s", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:3000]
    return done.stdout


def test_nothing_is_read_or_written_out_of_bounds(tmp_path):
    require("gcc")
    files = HERE / "test_kernels.py", HERE / "test_request_path.py", HERE.parent / "test_timed_values.py"
    assert "portable-fp32" in run_with_sanitizers(units("x86_64"), tmp_path / "core.so", *files)


def test_the_avx512_paths_in_emulation(tmp_path):
    require("gcc")
    if not Path("/usr/include/simde").exists():
        pytest.skip("this needs SIMDe's headers, from libsimde-dev")

    def emulated(unit):
        if unit.source == "paths.c":
            return unit._replace(instructions=f"-include {HERE}/emulated/every_feature.h -Wno-error")
        return unit._replace(instructions=f"-isystem {HERE}/emulated -Wno-psabi") if "avx512" in unit.defines else unit

    parts = list(map(emulated, units("x86_64")))
    said = run_with_sanitizers(parts, tmp_path / "core.so", HERE / "test_kernels.py", "-k", "avx512")
    assert said.split()[1:6] == AVX512


def driver(compiler, architecture, folder):
    parts = [*units(architecture), Unit(str(HERE / "driver.c"), f"-I{SOURCES}")]
    compile_units([compiler], parts, folder / "driver", ["-static"])
    return folder / "driver"


def assert_paths_compute_what_numpy_does(command, expected):
    assert subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split() == expected
    cases = list(plans.cases())
    for path in expected:
        output = subprocess.check_output([*command, path], input=b"".join(case.serialised() for case in cases))
        results = np.frombuffer(output, np.float32)
        for case in cases:
            width = case.program().output_width
            result, results = np.split(results, [case.count * width])
            case.check(result.reshape(case.count, width), path)


def test_the_arm_paths_under_qemu(tmp_path):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    program = driver("aarch64-linux-gnu-gcc", "aarch64", tmp_path)
    plain = ["neon-fp32", "portable-fp32"]
    assert_paths_compute_what_numpy_does(["qemu-aarch64", "-cpu", "neoverse-n1", program], ["neon-int8", *plain])
    assert_paths_compute_what_numpy_does(["qemu-aarch64", "-cpu", "cortex-a53", program], plain)


def test_a_cpu_without_avx_gets_the_portable_path(tmp_path):
    require("gcc", "qemu-x86_64")
    program = driver("gcc", "x86_64", tmp_path)
    assert_paths_compute_what_numpy_does(["qemu-x86_64", "-cpu", "Nehalem", program], ["portable-fp32"])
