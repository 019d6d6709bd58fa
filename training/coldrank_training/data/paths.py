"""The files that a path stands for, and the columns that their folders' names hold."""

import glob
import os
from pathlib import Path
from urllib.parse import unquote

from coldrank.s3 import S3Path, described, is_s3
from coldrank_training.data.downloads import downloaded

_NO_PARTITION = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")


def located(root: Path, pattern: str) -> str:
    """A path of the spec's, from its folder. Either may be an s3:// URL."""
    return described(pattern if is_s3(pattern) else root / pattern)


def find_files(root: Path, pattern: str) -> list[Path]:
    """Of a file, a folder or a glob, in name order. A job's markers, like `_SUCCESS`, are left out."""
    asked = Path(os.path.expanduser(pattern))
    if is_s3(where := located(root, pattern)):
        return downloaded(S3Path.parse(where), find_files)
    if (root / asked).exists():
        matches = [root / asked]
    else:
        names = map(Path, glob.glob(str(asked), root_dir=root, recursive=True))
        matches = [root / name for name in names if not any(map(_is_marker, set(name.parts) - set(asked.parts)))]
    found = set(matches)
    for folder in filter(Path.is_dir, matches):
        inside = (file.relative_to(folder) for file in folder.rglob("*"))
        found |= {folder / file for file in inside if not any(part[0] in "._" for part in file.parts)}
    return sorted(filter(Path.is_file, found))


def _is_marker(name: str) -> bool:
    """A file such as `_2024.csv` that a glob matches was asked for."""
    return name.startswith("_") and "." not in name


def partitions(file: Path) -> dict[str, str | None]:
    """The columns in a path such as `day=2024-03-01/surface=feed/part-0.csv`."""
    pairs = (folder.split("=", 1) for folder in file.absolute().parent.parts if "=" in folder[1:])
    return {unquote(name): None if value in _NO_PARTITION else unquote(value) for name, value in pairs if name}
