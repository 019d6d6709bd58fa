"""A short, seeded run of the kill benchmark."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_kills_lose_no_acknowledged_write_and_count_none_twice(run_path, bundle_path, tmp_path):
    (tmp_path / "run").symlink_to(run_path)
    (tmp_path / "bundle").symlink_to(bundle_path)
    script = Path(__file__).parents[2] / "load_tests/online/kills.py"
    command = [sys.executable, script, tmp_path, "--kills", "4", "--within", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    kills, _, lost_items, events, lost_events, *_ = done.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert (kills, lost_items, lost_events) == ("4", "0", "0")
    assert int(events.replace(",", "")) > 100
