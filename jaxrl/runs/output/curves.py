"""Learning curves from one column of metrics.csv, for one run or as quartiles over several."""

import math

import numpy as np

from jaxrl.errors import BadInput, unknown
from jaxrl.runs.output.aggregates import interquartile_band
from jaxrl.runs.store.metrics import PLACE
from jaxrl.runs.store.results import Result, Results

Curve = np.ndarray  # [points, 2]: steps and values. A gap lies between two values of NaN.
_SCORES = ("return", "success")  # the metrics for which lower is known to be worse


def find_column(results: Results, metric: str) -> str:
    path, columns = results.folder.path, results.columns
    for name in (metric, f"episode_{metric}"):  # evaluations call it "success" or "return"
        if name in columns:
            return name
    if metric.startswith("eval_") and "eval_return" not in columns:
        raise BadInput(f"{path} has no {metric}. A run logs that only with --eval-every.")
    raise unknown(f"metric in {path}:", metric, [x for x in columns if x not in PLACE])


def curve_of(run: Result, column: str) -> Curve:
    """Returns the run's finite values and its gaps. The curve is empty if no value is finite."""
    logged = ((float(row["env_steps"]), float(row.get(column) or "nan")) for row in run.rows)
    points = [point for point in logged if math.isfinite(point[1])]
    edges = [(steps, math.nan) for start, end in run.gaps for steps in (start + 0.25, end - 0.25)]
    return np.reshape(sorted(points + edges) if points else [], (-1, 2))


def seed_curves(runs: list[Result], column: str) -> list[Curve]:
    """Returns the runs' curves, without the empty ones.

    If the column is a score, the curve of a diverged run continues at the lowest value of any run.
    A median over only the surviving runs would look too good.
    """
    curves = [curve_of(run, column) for run in runs]
    points = np.vstack(curves)
    if len(points) and column.removeprefix("episode_").removeprefix("eval_") in _SCORES:
        end, lowest = points[:, 0].max(), np.nanmin(points[:, 1])
        for index, (run, curve) in enumerate(zip(runs, curves, strict=True)):
            start = curve[-1, 0] + 1 if len(curve) else 0
            if run.entry and run.entry["status"] == "diverged" and start < end:
                curves[index] = np.vstack([curve, [start, lowest], [end, lowest]])
    return [curve for curve in curves if len(curve)]


def gap_edges(curve: Curve) -> np.ndarray:
    """Returns the steps at which each gap starts and ends, with shape [gaps, 2]."""
    return curve[np.isnan(curve[:, 1]), 0].reshape(-1, 2)


def quartiles(curves: list[Curve], as_intervals: bool = False) -> np.ndarray:
    """Returns the steps and the three quartiles over the curves, with shape [4, points].

    With `as_intervals`, the interquartile mean and the bounds of its 95% interval replace the
    quartiles.

    The result ends when fewer than half of the curves remain. Seeds that end early are often the
    best or the worst, so the last few would be misleading. For the same reason, a gap in one curve
    is a gap in the result.
    """
    longest = max(curves, key=lambda curve: (curve[-1, 0], len(curve)))
    unbroken = np.isfinite(np.diff(longest[:, 1]))
    slack = np.diff(longest[:, 0])[unbroken].max(initial=0)  # seeds end a few steps apart
    steps = np.union1d(longest[:, 0], np.vstack([gap_edges(curve) for curve in curves]))
    lasting = np.array([steps <= curve[-1, 0] + slack for curve in curves])
    values = np.array([np.interp(steps, *curve.T) for curve in curves])
    is_gap = (np.isnan(values) & lasting).any(0)
    if as_intervals:
        found = interquartile_band(np.nan_to_num(values))
    else:
        found = np.nanpercentile(np.where(lasting, np.nan_to_num(values), np.nan), [25, 50, 75], 0)
    return np.vstack([steps, np.where(is_gap, np.nan, found)])[:, lasting.mean(0) >= 0.5]
