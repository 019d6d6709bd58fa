"""The command that `train` and `select` suggest can be pasted, and gives each run a bundle of its own."""

import shlex
from pathlib import Path

import pytest

from coldrank_training.commands.common import print_written


@pytest.mark.parametrize(
    ("run", "bundle"),
    [
        ("run", "bundle"),
        ("run-2", "bundle-2"),
        ("old run", "old bundle"),
        ("pruned", "pruned-bundle"),
        ("runs/monday", "monday-bundle"),
    ],
)
def test_the_bundle_is_named_after_the_run(run, bundle, capsys):
    print_written(Path(run))
    assert shlex.split(capsys.readouterr().out.partition("Next: ")[2]) == ["coldrank", "export", run, "-o", bundle]
