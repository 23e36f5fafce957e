"""Learning curves: the median over seeds, with a band from the lower to the upper quartile."""

import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.errors import BadInput, unknown
from jaxrl.runs.folder import Folder, write_whole
from jaxrl.runs.logs import PLACE, read_metrics

Curve = np.ndarray  # [points, 2]: steps and values
_LONGEST_LEGEND = 16


def plot(
    folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    metric: str = "episode_return",
) -> None:
    """Draws one column of metrics.csv, with one colour for each folder or swept setting."""
    paths = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    groups: dict[str, list[Curve]] = {}
    names = [Path(path).resolve().name for path in paths]
    for path, name in zip(paths, names, strict=True):
        prefix = "" if len(paths) == 1 else name if names.count(name) == 1 else str(path)
        found = _curves(Folder(path), metric)
        if not found:
            raise BadInput(f"{path} has no values of {metric} yet. Let it train for longer.")
        groups |= {f"{prefix} {label}".strip() or name: each for label, each in found.items()}
    draw(groups, metric, Path(out))


def draw_own_curve(folder: Folder) -> None:
    """Leaves curve.png, with empty axes if no episode ended."""
    name = folder.path.resolve().name
    groups = {label or name: curves for label, curves in _curves(folder, "episode_return").items()}
    draw(groups, "episode_return", folder.curve)


def draw(groups: dict[str, list[Curve]], metric: str, out: Path) -> None:
    """Draws each labelled group of curves as a line and a band."""
    from matplotlib import colormaps
    from matplotlib.ticker import EngFormatter

    figure, axes = new_figure()
    colours = colormaps["tab10" if len(groups) <= 10 else "tab20"].colors  # type: ignore[attr-defined]
    lines = []
    for curves, colour in zip(groups.values(), itertools.cycle(colours)):
        steps, low, middle, high = _quartiles(curves)
        lines += axes.plot(steps, middle, color=colour, marker="." if len(steps) < 3 else "")
        axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.set(xlabel="environment steps", ylabel=metric.replace("_", " "))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if 0 < len(groups) <= _LONGEST_LEGEND:
        labels = [k + (f" ({len(v)} seeds)" if len(v) > 1 else "") for k, v in groups.items()]
        for text in axes.legend(lines, labels, frameon=False, fontsize="small").get_texts():
            text.set_parse_math(False)
    save_figure(figure, out)


def new_figure() -> tuple[Any, Any]:
    """A figure and its axes, in the one style of all our plots."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def picture_format(out: Path) -> str:
    if (kind := out.suffix.lower().lstrip(".")) not in ("png", "svg", "pdf", "jpg"):
        raise BadInput(f"Cannot tell the format of {out}. End it in .png, .svg, .pdf or .jpg.")
    return kind


def save_figure(figure: Any, out: Path) -> None:
    data = io.BytesIO()
    figure.savefig(data, format=picture_format(out))
    write_whole(out, data.getvalue())


def _quartiles(curves: list[Curve]) -> np.ndarray:
    """[4, points]: steps and three quartiles, for as long as half of the curves last.

    Seeds that end early are often the best or the worst, so the last few would mislead.
    """
    steps = max(curves, key=lambda curve: curve[-1, 0])[:, 0]
    slack = np.diff(steps).max(initial=0)  # seeds end a few idle steps apart
    lasting = np.array([steps <= curve[-1, 0] + slack for curve in curves])
    values = np.where(lasting, [np.interp(steps, *curve.T) for curve in curves], np.nan)
    return np.vstack([steps, np.nanpercentile(values, [25, 50, 75], 0)])[:, lasting.mean(0) >= 0.5]


def _curves(folder: Folder, metric: str) -> dict[str, list[Curve]]:
    """Each run's curve, grouped by swept values. Stages without the metric leave a gap."""
    table = folder.read_table()
    columns, rows = read_metrics(folder.metrics)
    if metric not in columns and f"episode_{metric}" in columns:
        metric = f"episode_{metric}"  # evaluations call the same figure "success" or "return"
    if metric.startswith("eval_") and "eval_return" not in columns:
        raise BadInput(f"{folder.path} has no {metric}. A run logs that only with --eval-every.")
    if metric not in columns:
        raise unknown(f"metric in {folder.path}:", metric, [c for c in columns if c not in PLACE])
    points: dict[int, list[tuple[float, float]]] = {}
    for row in rows:
        if np.isfinite(value := float(row[metric] or "nan")):
            points.setdefault(int(row["run"]), []).append((float(row["env_steps"]), value))
    sweep = table.get("sweep", {})
    named = ([f"{name}={value}" for value in values] for name, values in sweep.items())
    labels = [", ".join(combination) for combination in itertools.product(*named)]
    groups: dict[str, list[Curve]] = {}
    for run in sorted(points):
        groups.setdefault(labels[run // table.get("seeds", 1)], []).append(np.array(points[run]))
    return groups
