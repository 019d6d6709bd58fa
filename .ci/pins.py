"""Write constraints.txt: the newest versions that satisfy pyproject.toml, with torch held where it was tested."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

TORCH = "torch==2.13.0"
HEADER = """\
# Written by `make pins`. Used by `make` and by the images; `pip install .` needs none of it.
# NVIDIA's libraries are left out, since each build of torch names its own. docker/nvidia.txt has the cuda image's.
"""
UNPINNED = re.compile(r"coldrank|triton|(nvidia|cuda)-.*")


def main() -> None:
    root = Path(__file__).resolve().parents[1]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys() - {"cuda"}
    resolve = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--report", "-"]
    done = subprocess.run([*resolve, f".[{','.join(extras)}]", TORCH], cwd=root, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    versions = {
        re.sub(r"[-_.]+", "-", each["metadata"]["name"]).lower(): each["metadata"]["version"].partition("+")[0]
        for each in json.loads(done.stdout)["install"]
    }
    if runtime := versions.get("onnxruntime-gpu", versions.get("onnxruntime")):  # one or the other, by platform
        versions["onnxruntime"] = versions["onnxruntime-gpu"] = runtime
    pins = [f"{name}=={version}\n" for name, version in sorted(versions.items()) if not UNPINNED.fullmatch(name)]
    (root / "constraints.txt").write_text(HEADER + "".join(pins))


if __name__ == "__main__":
    main()
