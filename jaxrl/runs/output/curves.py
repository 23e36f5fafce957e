"""One column of metrics.csv over the steps, for one run or as quartiles over several."""

import math

import numpy as np

from jaxrl.errors import BadInput, unknown
from jaxrl.runs.store.metrics import PLACE
from jaxrl.runs.store.results import Result, Results

Curve = np.ndarray  # [points, 2]: steps and values. A gap lies between two values of NaN.


def find_column(results: Results, metric: str) -> str:
    path, columns = results.folder.path, results.columns
    for name in (metric, f"episode_{metric}"):  # evaluations call it "success" or "return"
        if name in columns:
            return name
    if metric.startswith("eval_") and "eval_return" not in columns:
        raise BadInput(f"{path} has no {metric}. A run logs that only with --eval-every.")
    raise unknown(f"metric in {path}:", metric, [x for x in columns if x not in PLACE])


def curve_of(run: Result, column: str) -> Curve:
    """The run's finite values and its gaps. It is empty if there is no such value."""
    logged = ((float(row["env_steps"]), float(row.get(column) or "nan")) for row in run.rows)
    points = [point for point in logged if math.isfinite(point[1])]
    edges = [(steps, math.nan) for start, end in run.gaps for steps in (start + 0.25, end - 0.25)]
    return np.reshape(sorted(points + edges) if points else [], (-1, 2))


def gap_edges(curve: Curve) -> np.ndarray:
    """[gaps, 2]"""
    return curve[np.isnan(curve[:, 1]), 0].reshape(-1, 2)


def quartiles(curves: list[Curve]) -> np.ndarray:
    """[4, points]: steps and three quartiles, for as long as half of the curves last.

    Seeds that end early are often the best or the worst, so the last few would mislead. For the
    same reason, a gap in one curve is a gap in all.
    """
    longest = max(curves, key=lambda curve: curve[-1, 0])
    unbroken = np.isfinite(np.diff(longest[:, 1]))
    slack = np.diff(longest[:, 0])[unbroken].max(initial=0)  # seeds end a few idle steps apart
    steps = np.union1d(longest[:, 0], np.vstack([gap_edges(curve) for curve in curves]))
    lasting = np.array([steps <= curve[-1, 0] + slack for curve in curves])
    values = np.array([np.interp(steps, *curve.T) for curve in curves])
    is_gap = (np.isnan(values) & lasting).any(0)
    known = np.where(lasting, np.nan_to_num(values), np.nan)
    found = np.where(is_gap, np.nan, np.nanpercentile(known, [25, 50, 75], 0))
    return np.vstack([steps, found])[:, lasting.mean(0) >= 0.5]
