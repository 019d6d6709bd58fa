"""Usage: demo_bundle.py BUNDLE RUN

Fill two folders with the demo's COLD model, unless they hold it already or MOUNTED names a bundle of the user's.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MANIFEST = "manifest.json"


def main(bundle: Path, run: Path) -> None:
    if os.environ.get("MOUNTED") or (bundle / MANIFEST).exists():
        print("A bundle is in place, so the demo is not built")
        return
    with tempfile.TemporaryDirectory() as work:
        if status := subprocess.call(["coldrank", "demo", "--no-load-test", "-o", work]):
            sys.exit(status)
        # A mount point cannot be replaced by a rename, so the bundle's manifest comes last and marks the copy as whole.
        manifest = Path(work, "cold", MANIFEST).rename(Path(work, MANIFEST))
        shutil.copytree(Path(work, "cold-run"), run, dirs_exist_ok=True)
        shutil.copytree(Path(work, "cold"), bundle, dirs_exist_ok=True)
        shutil.copyfile(manifest, bundle / MANIFEST)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
