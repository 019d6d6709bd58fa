"""Run pytest on another build of the scoring core: python with_core.py LIBRARY [pytest's arguments]"""

import sys
from pathlib import Path

import pytest

from coldrank.native import build

if __name__ == "__main__":
    build.library_path = lambda: Path(sys.argv[1])
    from coldrank.native.library import paths

    print("paths:", *paths())
    sys.exit(pytest.main(sys.argv[2:]))
