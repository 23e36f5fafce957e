"""Statistics over several tasks, with stratified bootstrap intervals (Agarwal et al. 2021).

Scores are given as one vector for each task. Tasks count equally, however many runs they have. A
resample is represented by each run's share of its task, so the scores are sorted only once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 20_000
BAND_RESAMPLES = 2_000  # for the confidence bands of curves
_BATCH = 2_000_000  # the number of shares held in memory at once

Shares = list[np.ndarray]  # [resamples, runs] for each vector of scores; rows sum to 1


class Estimate(NamedTuple):
    """A statistic and its 95% confidence interval, which is NaN if a task has only one run."""

    value: float
    low: float
    high: float


def interquartile_mean(scores: Sequence[ArrayLike]) -> Estimate:
    """Returns the mean of all N runs, without the lowest N // 4 and the highest N // 4."""
    tasks = [np.sort(np.asarray(each, float)) for each in scores]
    pooled = np.concatenate(tasks)
    order, cut = np.argsort(pooled), len(pooled) // 4 / len(pooled)

    def statistic(shares: Shares) -> np.ndarray:
        reached = np.cumsum(np.hstack(shares)[:, order], 1) / len(tasks)
        kept = np.diff(np.clip(reached, cut, 1 - cut), prepend=cut)
        return kept @ pooled[order] / kept.sum(1)

    return _bootstrap(statistic, tasks)


def improvement(scores: Sequence[ArrayLike], others: Sequence[ArrayLike]) -> Estimate:
    """Returns the probability that a run beats one of `others` on a random task.

    Ties count half.
    """
    ours, theirs = ([np.sort(np.asarray(x, float)) for x in each] for each in (scores, others))

    def statistic(shares: Shares) -> np.ndarray:
        chances = []
        for x, y, x_shares, y_shares in zip(
            ours, theirs, shares[: len(ours)], shares[len(ours) :], strict=True
        ):
            below = np.pad(np.cumsum(y_shares, 1), ((0, 0), (1, 0)))
            beaten = below[:, np.searchsorted(y, x)] + below[:, np.searchsorted(y, x, "right")]
            chances.append((x_shares * beaten / 2).sum(1))
        return np.mean(chances, 0)

    return _bootstrap(statistic, ours + theirs)


def profile(scores: Sequence[ArrayLike], thresholds: np.ndarray) -> np.ndarray:
    """Returns the fraction of runs that score above each threshold, with its 95% interval.

    The result has shape [3, thresholds].
    """
    above = [np.asarray(each, float)[:, None] > thresholds for each in scores]
    rng = np.random.default_rng(0)
    draws = [rng.multinomial(len(x), np.full(len(x), 1 / len(x)), BAND_RESAMPLES) for x in above]
    shares = np.mean([counts @ x / len(x) for counts, x in zip(draws, above, strict=True)], 0)
    band = np.percentile(shares, [2.5, 97.5], 0) * (1 if min(map(len, above)) > 1 else np.nan)
    return np.vstack([np.mean([x.mean(0) for x in above], 0), band])


def interquartile_band(values: np.ndarray) -> np.ndarray:
    """Returns the interquartile mean over runs at each point, with its 95% interval.

    `values` has shape [runs, points]. The result has shape [3, points], and holds the lower bound,
    the mean and the upper bound.
    """
    runs, cut = len(values), len(values) // 4
    rng, count = np.random.default_rng(0), min(BAND_RESAMPLES, 200 + _BATCH // runs // 100)
    draws = np.vstack([np.arange(runs), rng.integers(runs, size=(count, runs))])
    means = np.array([np.sort(x[draws])[:, cut : runs - cut].mean(1) for x in values.T]).T
    low, high = np.percentile(means[1:], [2.5, 97.5], 0)
    return np.vstack([low, means[0], high])


def _bootstrap(statistic: Callable[[Shares], np.ndarray], vectors: list[np.ndarray]) -> Estimate:
    """Returns the percentile interval, resampling each vector separately with a fixed seed."""
    even = [np.full(len(each), 1 / len(each)) for each in vectors]
    value = float(statistic([shares[None] for shares in even])[0])
    if min(map(len, vectors)) < 2:
        return Estimate(value, np.nan, np.nan)
    rng, size = np.random.default_rng(0), 1 + _BATCH // sum(map(len, vectors))
    sizes = [min(size, RESAMPLES - done) for done in range(0, RESAMPLES, size)]
    values = [statistic([rng.multinomial(len(p), p, n) / len(p) for p in even]) for n in sizes]
    return Estimate(value, *np.percentile(np.concatenate(values), [2.5, 97.5]).tolist())
