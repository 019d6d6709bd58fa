"""Assigning users to versions, and the intervals of what they then do."""

import numpy as np
import pytest
from scipy import stats

from coldrank.bundle.listing import Arm, Split
from coldrank.traffic.assignment import Assignment
from coldrank.traffic.intervals import Rate, estimate, lift
from coldrank.traffic.usage import Usage, latency_bin

USERS = range(20_000)


def assigned(shares):
    split = Split(since=0, arms=[Arm(number=number, model="", share=share) for number, share in shares.items()])
    return np.array(list(shares))[list(map(Assignment(split), USERS))]


@pytest.mark.parametrize("shares", [{12: 90, 14: 10}, {1: 99.5, 2: 0.5}, {3: 20, 5: 30, 8: 50}])
def test_each_version_gets_its_share_of_consecutive_ids(shares):
    found = assigned(shares)
    expected = [share * len(USERS) / 100 for share in shares.values()]
    assert stats.chisquare([(found == number).sum() for number in shares], expected).pvalue > 0.001


def test_raising_a_share_takes_no_user_from_that_version():
    before, after = assigned({1: 60, 2: 10, 3: 30}), assigned({1: 40, 2: 40, 3: 20})
    assert set(after[before == 2]) == {2}
    assert set(after[before != after]) == {2}


def test_another_split_draws_its_users_afresh():
    table = stats.contingency.crosstab(assigned({12: 50, 14: 50}), assigned({12: 50, 15: 50})).count
    assert stats.chi2_contingency(table).pvalue > 0.001


def test_with_one_event_a_user_it_is_the_t_interval():
    values = np.random.default_rng(0).gamma(2, size=15)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert estimate(Rate(values, np.ones(15))) == pytest.approx((values.mean(), *expected), rel=1e-3)


def test_intervals_hold_the_truth_95_times_in_100_where_those_over_events_do_not():
    random, trials, rates, lifts, naive = np.random.default_rng(1), 600, 0, 0, 0

    def simulated(users, factor):
        views = np.ceil(random.lognormal(2.5, 1, users))
        clicks = random.binomial(views.astype(int), factor * random.beta(1, 4, users) / 2)
        groups = random.integers(1024, size=users)
        return Rate(np.bincount(groups, clicks, 1024), np.bincount(groups, views, 1024))

    for _ in range(trials):
        control, other = simulated(4500, 1), simulated(500, 1.2)
        _, low, high = estimate(other)
        rates += low < 0.12 < high
        _, low, high = lift(other, control)
        lifts += low < 0.2 < high
        naive += abs(other.value - 0.12) < 1.96 * np.sqrt(0.12 * 0.88 / other.counts.sum())
    assert (rates / trials, lifts / trials) == pytest.approx((0.95, 0.95), abs=0.025)
    assert naive / trials < 0.7


def test_a_few_users_give_no_interval_however_many_events_they_have():
    few = Rate(np.full(5, 1000.0), np.full(5, 4000.0))
    assert (estimate(few), lift(few, few)) == ((0.25, None, None), (0, None, None))
    assert estimate(Rate(np.zeros(5), np.zeros(5))) is None


def test_quantiles_of_latency_are_near_the_exact_ones():
    seconds = np.random.default_rng(2).lognormal(-7, 1, 5000)
    usage = Usage([*map(latency_bin, seconds), *["answered"] * len(seconds)])
    exact = 1000 * np.quantile(seconds, [0.5, 0.99], method="inverted_cdf")
    assert [usage.milliseconds(0.5), usage.milliseconds(0.99)] == pytest.approx(exact, rel=0.025)


def test_a_lift_has_no_bounds_while_the_sign_of_a_mean_is_unknown():
    """A label that is a number may be negative, as a profit is."""
    counts, profits = np.ones(100), np.tile([-10.0, 10.001], 50)
    assert lift(Rate(np.arange(100.0), counts), Rate(profits, counts)) == (pytest.approx(98_999), None, None)
