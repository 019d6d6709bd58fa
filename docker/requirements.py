"""Usage: requirements.py PYPROJECT FOLDER

Write the dependencies as base.txt, and each extra's as a file of its name. An image installs from these files, so its
layers stay valid until a dependency changes.
"""

import sys
import tomllib
from pathlib import Path


def main(pyproject: Path, folder: Path) -> None:
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    folder.mkdir(exist_ok=True)
    for name, requirements in {"base": project["dependencies"], **project["optional-dependencies"]}.items():
        (folder / f"{name}.txt").write_text("\n".join(requirements) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
