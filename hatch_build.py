"""Compiles the scoring core while the package is built. Without a core the package still installs, and says so."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

core = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "service/coldrank/native/build.py")))


class CoreHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """zig is a large download, so only a machine that has no adequate compiler gets it."""
        return ["ziglang>=0.14"] if core.needs_zig() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        try:
            library = core.build(core.HOME if version == "editable" else Path(self._folder.name))
        except core.BuildError as error:
            self.app.display_warning(f"The native engine was not built, so a CPU will score on ONNX Runtime: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(library)] = f"coldrank/native/{library.name}"
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}  # it does not depend on Python's ABI

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
