from types import SimpleNamespace

import pytest

from coldrank.live.pacing import paced


@pytest.mark.parametrize(("needed", "expected"), [(True, [0.0016, 0.008, 0.05]), (False, [])])
def test_rests_grow_with_the_work_and_end_with_the_block(monkeypatch, needed, expected):
    worked, rests = [], []
    monkeypatch.setattr(
        "coldrank.live.pacing.time", SimpleNamespace(thread_time=lambda: sum(worked), sleep=rests.append)
    )
    with paced(needed) as pause:
        for seconds in (0.0002, 0.0002, 0.002, 10):
            worked.append(seconds)
            pause()
    worked.append(1)
    pause()
    assert rests == pytest.approx(expected)
