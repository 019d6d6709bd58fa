"""Fixtures for the tests of exported feedback."""

import pytest


@pytest.fixture
def day(built, tmp_path):
    """A spec's path, and the run that was trained on its log."""
    from retrain_support import first_day  # it imports torch, which most tests do without

    return first_day(built, tmp_path)


@pytest.fixture
def state(day, tmp_path):
    """An empty live state, which is written to through that run's features."""
    from retrain_support import State

    return State(day[1], tmp_path / "state")
