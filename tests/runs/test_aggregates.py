"""The statistics, against rliable and against their definitions."""

import itertools

import numpy as np
import pytest
import scipy.stats

from jaxrl.runs.output.aggregates import improvement, interquartile_mean

X = [
    [0.91, 0.62, 1, 0.85, 0.13, 0.77, 1, 0.95, 0.58, 0.88],
    [0.4, 0.55, 0.31, 0.72, 0.49, 0, 0.66, 0.52, 0.45, 0.61],
    [1.3, 0.98, 1.12, 0.75, 2.4, 1.05, 0.9, 1.21, 0.83, 1],
]
Y = [
    [0.8, 1, 0.35, 0.62, 0.7, 0.93, 0.5],
    [0.42, 0.2, 0.55, 0.38, 0, 0.6, 0.33],
    [0.7, 1.1, 0.95, 0.64, 1, 0.81, 1.5],
]


def test_the_figures_are_those_of_rliable():
    """rliable 1.2.0 does not import with pandas 3, so these are its `get_interval_estimates` of
    `aggregate_iqm` (20,000 resamples) and `probability_of_improvement` (5,000) with pandas 2."""
    pairs = [
        (interquartile_mean(X), (0.785, 0.70436, 0.855)),
        (interquartile_mean(Y), (0.66090909, 0.56, 0.76727)),
        (improvement(X, Y), (0.65238095, 0.48571, 0.80476)),
    ]
    for ours, theirs in pairs:
        assert ours.value == pytest.approx(theirs[0], abs=1e-8)
        assert ours == pytest.approx(theirs, abs=0.005)


@pytest.mark.parametrize("runs", range(1, 10))
def test_the_mean_is_trimmed_as_scipy_does(runs):
    wanted = scipy.stats.trim_mean(X[2][:runs], 0.25)
    assert interquartile_mean([X[2][:runs]]).value == pytest.approx(wanted)


def test_a_task_with_more_seeds_counts_no_more():
    assert interquartile_mean([[0.0] * 2, [1.0] * 30]) == pytest.approx((0.5, 0.5, 0.5))
    assert improvement([[1, 1], [0] * 30], [[0] * 3, [1] * 9]) == pytest.approx((0.5, 0.5, 0.5))


def test_improvement_counts_pairs_and_half_of_the_ties():
    x, y = [-np.inf, 1, 2, 2], [-np.inf, 2, 0]
    wanted = np.mean([(a > b) + (a == b) / 2 for a, b in itertools.product(x, y)])
    assert improvement([x], [y]).value == pytest.approx(wanted)


def test_one_seed_gives_no_interval_and_the_order_of_seeds_changes_none():
    assert np.isnan(interquartile_mean([[1.0], X[0]])[1:]).all()
    assert interquartile_mean([x[::-1] for x in X]) == interquartile_mean(X)
