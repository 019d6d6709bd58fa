"""Which fits are made, when they end, and how the time left is estimated."""

import math

import pytest

from coldrank.bundle.card import Quality
from coldrank_training import progress_bar
from coldrank_training.fitting.fit import Fit
from coldrank_training.fitting.l2_search import DEFAULT_L2, L2Search, Setting, steadiest
from coldrank_training.fitting.stopping import check_is_due, has_stalled, is_hopeless
from coldrank_training.metrics import Point
from coldrank_training.progress_bar import Estimate, ProgressBar, Stage, spoken


def curve(*scores):
    return [(100 * number, score) for number, score in enumerate(scores, 1)]


def test_checks_thin_out_in_a_long_fit():
    assert [step for step in range(1, 150) if check_is_due(step, 10)] == [*range(10, 90, 10), 100, 120, 140]


def test_a_longer_fit_gets_more_patience():
    assert not has_stalled(curve(0.7, 0.6, 0.6), 100)
    assert has_stalled(curve(0.7, 0.6, 0.6, 0.70005), 100)
    rising = [0.5 + number / 100 for number in range(15)]
    assert not has_stalled(curve(*rising, *[0.6] * 3), 100)
    assert has_stalled(curve(*rising, *[0.6] * 4), 100)


PEAKS_EARLY, STILL_RISING = curve(0.68, 0.70, 0.69, 0.68), curve(0.60, 0.62, 0.64, 0.66, 0.68, 0.70, 0.72, 0.74)


@pytest.mark.parametrize(
    ("own", "rival", "hopeless"),
    [
        (curve(0.60, 0.61), PEAKS_EARLY, False),  # the rival has not yet passed its peak
        (curve(0.60, 0.61, 0.62), PEAKS_EARLY, True),
        (curve(0.60, 0.63, 0.66), PEAKS_EARLY, False),  # catching up
        (curve(0.60, 0.699, 0.699), PEAKS_EARLY, False),  # a tie
        (curve(0.50, 0.51, 0.52, 0.53, 0.54), STILL_RISING, False),  # too soon to tell
        (curve(0.50, 0.51, 0.52, 0.53, 0.54, 0.55), STILL_RISING, True),
        (curve(0.59, 0.605, 0.62, 0.635, 0.65, 0.665), STILL_RISING, False),  # only a little slower
        (curve(0.1, 0.1, 0.1), [], False),
    ],
)
def test_a_fit_is_given_up_only_if_it_is_behind_and_not_catching_up(own, rival, hopeless):
    assert is_hopeless(own, rival, 100) == hopeless


@pytest.mark.parametrize(
    ("ideal", "peak_epoch", "found", "most_fits"),
    [(2000, 1, 2000, 6), (6000, 1, 6325, 7), (3, 1, 3.2, 6), (50, 10, 50, 3), (20, 10, 20, 3), (8, 10, 8, 4)],
)
def test_the_search_reaches_far_in_few_fits(ideal, peak_epoch, found, most_fits):
    def fit(setting):
        score = 0.7 - 0.01 * abs(math.log(setting.l2 / ideal)) - 0.005 * (setting.lr_factor < 1)
        valid = Quality(rows=1, auc=score, gauc=score, logloss=1, calibration=1)
        return Fit(None, valid, None, [Point(epoch=peak_epoch, train_loss=1, valid=valid)])

    search = L2Search(lambda settings, earlier: [fit(each) for each in settings])
    search.attempt(Setting(DEFAULT_L2))
    search.go_on()
    assert search.best.l2 == pytest.approx(found, rel=0.001)
    assert len(search.fits) <= most_fits


def test_a_strong_l2_that_merely_ties_does_not_draw_the_search_away():
    def fit(setting):
        score = 0.7 + 0.0001 * math.log10(setting.l2)
        valid = Quality(rows=1, auc=score, gauc=score, logloss=1, calibration=1)
        return Fit(None, valid, None, [Point(epoch=1, train_loss=1, valid=valid)])

    search = L2Search(lambda settings, earlier: [fit(each) for each in settings])
    search.attempt(Setting(DEFAULT_L2))
    search.go_on()
    assert sorted(round(each.l2) for each in search.fits) == [20, 20, 63, 200]
    assert round(steadiest(search.fits).l2) == 63


def test_the_estimate_follows_the_stages_and_the_time_of_a_fit():
    now = [0]
    first, second, last = Stage("a", fits=1), Stage("b", fits=4, parallel=True), Stage("c", seconds=7)
    estimate = Estimate([first, second, last], lambda: now[0])
    assert estimate.left() is None
    estimate.fit_takes(10, finished=False)
    now[0] = 4
    assert estimate.left() == 6 + 40 + 7
    estimate.fit_takes(20, finished=True)
    estimate.fit_takes(1, finished=False)
    estimate.at_once = 4
    estimate.begin(second)
    estimate.begin(first)
    assert (estimate.stage, estimate.left()) == ("b", 40 + 7)
    now[0] = 1000
    assert 7 < estimate.left() < 20


def test_an_estimate_is_rounded_up():
    assert [spoken(each) for each in (0, 41, 91, 9000)] == ["5 seconds", "45 seconds", "2 minutes", "2.5 hours"]


def test_without_a_terminal_the_bar_is_a_plain_line(monkeypatch, capsys):
    monkeypatch.setattr(progress_bar, "LINE_SECONDS", 0.01)
    bar, said = ProgressBar([Stage("Fitting", fits=1)]), ""
    bar.estimate.fit_takes(36_000, finished=True)
    bar.running["[cold]"] = 1.5
    with bar:
        while "\n" not in said:
            said += capsys.readouterr().err
    assert said.splitlines()[0] == "0%, about 10.0 hours left. Fitting: [cold] at epoch 1.5"
