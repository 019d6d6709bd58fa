"""`coldrank evaluate --log` says when its figures mislead."""

import json

import typer
from typer.testing import CliRunner

from coldrank.bundle.bundle import Bundle
from coldrank_training.commands.evaluate import evaluate

APP = typer.Typer()
APP.command()(evaluate)


def warnings(bundle_path, folder, tab="0", early=0):
    """On 20 rows, of which the first are `early`: no later than the training log."""
    last = Bundle(bundle_path).snapshot.origin.last_time
    rows = (f"{row % 3},{row},{last + 1 + row - early},{tab},{row // 3 % 2}\n" for row in range(20))
    (folder / "log.csv").write_text("user_id,item_id,time,tab,click\n" + "".join(rows))
    result = CliRunner().invoke(APP, [str(bundle_path), "--log", str(folder / "log.csv"), "--json"])
    found = json.loads(result.stdout).get("warnings", [])
    assert result.stderr.splitlines() == [f"Warning: {warning}" for warning in found]
    return found


def test_a_later_log_with_every_column_gets_no_warning(bundle_path, tmp_path):
    assert warnings(bundle_path, tmp_path) == []


def test_an_empty_column_is_named(bundle_path, tmp_path):
    (warning,) = warnings(bundle_path, tmp_path, tab="")
    assert "'tab' has no value on any row" in warning


def test_rows_from_the_time_of_training_are_counted(bundle_path, tmp_path):
    (warning,) = warnings(bundle_path, tmp_path, early=5)
    assert warning.startswith("5 of the 20 rows are no later than the last training row")
