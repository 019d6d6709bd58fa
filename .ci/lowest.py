"""Print constraints that hold each dependency at the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

FLOOR = re.compile(r"([\w.-]+)(?:\[.*?\])?>=([\w.]+)")


def main() -> None:
    project = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    floors = {found.groups() for group in groups for requirement in group if (found := FLOOR.match(requirement))}
    print(*(f"{name}=={version}" for name, version in sorted(floors)), sep="\n")


if __name__ == "__main__":
    main()
