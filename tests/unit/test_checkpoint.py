"""The checkpoint that fits and the learner share."""

import numpy as np
import pytest
from pydantic import RootModel

from coldrank.errors import StoreError
from coldrank_training.checkpoint import Checkpoint
from coldrank_training.run import Run

Step = RootModel[int]


def test_a_checkpoint_gives_back_its_record_parts_and_snapshot(run_path, tmp_path):
    snapshot, parts = Run.load(run_path).snapshot, {"weights": {"a/b": np.arange(3.0)}, "empty": {}}
    Checkpoint.save(tmp_path / "saved", Step(7), parts, snapshot)
    checkpoint = Checkpoint(tmp_path / "saved")
    assert checkpoint.record(Step).root == 7
    np.testing.assert_equal(checkpoint.parts("weights", "empty", "never saved"), parts)
    np.testing.assert_equal(checkpoint.snapshot().users.columns, snapshot.users.columns)


def test_a_damaged_checkpoint_is_refused(tmp_path):
    Checkpoint.save(tmp_path / "saved", Step(7), {"weights": {"a": np.arange(3.0)}})
    np.save(tmp_path / "saved" / "weights" / "0.npy", np.zeros(3))
    with pytest.raises(StoreError, match="damaged"):
        Checkpoint(tmp_path / "saved")
