"""The temporary file that encoded training rows wait in."""

import resource

import pytest
import torch

from coldrank.errors import DiskError
from coldrank_training.data.log import StoredLog
from coldrank_training.fitting.stream import Stream
from coldrank_training.run import Run


def test_a_disk_without_room_gives_a_clear_error(run_path):
    run = Run.load(run_path)
    rows = run.holdouts["valid"]
    log = StoredLog.of([rows.with_columns(run.snapshot.completed(rows.columns))])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(DiskError, match="Point TMPDIR at a disk with more room"):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            Stream(run.snapshot.encoder, log, torch.device("cpu"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
