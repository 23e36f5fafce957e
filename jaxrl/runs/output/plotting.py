"""Learning curves: the median over seeds, with a band from the lower to the upper quartile."""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.errors import BadInput, warn
from jaxrl.runs.output import figures
from jaxrl.runs.output.curves import Curve, find_column, gap_edges, quartiles, seed_curves
from jaxrl.runs.output.figures import literal
from jaxrl.runs.output.methods import (
    Folders,
    PathLike,
    Values,
    Variant,
    find_folders,
    name_methods,
    name_tasks,
    read_variants,
)
from jaxrl.runs.store.folder import Folder

_MOST_COLOURS = 10  # a larger sweep gets a colour bar
_MOST_IN_PANEL = 6  # a longer legend goes under the panels
_DASHES = ("-", "--", ":", "-.")


class Line(NamedTuple):
    """The seeds that are drawn as one median."""

    panel: str
    name: str  # the name of the folder or method
    swept: Values
    curves: list[Curve]

    def label(self, without: str | None = None) -> str:
        swept = ", ".join(f"{name}={x}" for name, x in self.swept.items() if name != without)
        return f"{self.name} {swept}".strip()


def plot(folders: Folders, out: PathLike, *, metric: str = "episode_return") -> None:
    """Plots learning curves from a column of metrics.csv.

    The plot has a panel for each task, and a line for each folder or swept value.

    Args:
        folders: Run folders or folders that contain them, or a dict from a line's name to such
            folders.
    """
    figures.picture_format(Path(out))
    variants: list[Variant] = []
    curves: dict[Variant, list[Curve]] = {}
    for label, folder in find_folders(folders):
        variants += (own := read_variants(label, folder, warn))
        column = find_column(own[0].results, metric)
        curves |= {each: seed_curves(each.runs, column) for each in own}
        if not any(curves[each] for each in own):
            raise BadInput(f"{folder.path} has no values of {column} yet. Let it train for longer.")
        if empty := sum(len(each.runs) - len(curves[each]) for each in own):
            warn(f"{empty} runs of {folder.path} have no values of {column}, and are not drawn.")
    tasks = name_tasks(variants, swept=False)
    names = _line_names(tasks)
    lines = [Line(tasks[x], names[x], x.swept, curves[x]) for x in variants if curves[x]]
    draw_lines(lines, metric, Path(out))


def draw_own_curve(folder: Folder) -> None:
    """Writes the folder's curve.png, with empty axes if no episode ended."""
    variants = read_variants(None, folder, lambda _: None)  # `resume` has reported any damage
    tasks = name_tasks(variants, swept=False)
    methods = name_methods(tasks, swept=False)
    column = "episode_return"
    lines = [Line(tasks[x], methods[x], x.swept, seed_curves(x.runs, column)) for x in variants]
    draw_lines([line for line in lines if line.curves], column, folder.curve)


def _line_names(tasks: dict[Variant, str]) -> dict[Variant, str]:
    """Names lines by folder, or by method if there are several tasks, so each keeps one colour."""
    paths = {each: each.results.folder.path for each in tasks}
    folders = {path: path.resolve().name for path in paths.values()}
    if len({*folders.values()}) < len(folders):
        folders = {path: str(path) for path in folders}
    methods = name_methods(tasks, swept=False)
    is_clear = len({(methods[x], tasks[x]) for x in tasks}) == len(folders)
    if is_clear and len({*tasks.values()}) > 1:
        return methods
    if is_clear:
        return {x: methods[x] if x.label else folders[paths[x]] for x in tasks}
    return {x: f"{x.label or ''} {folders[paths[x]]}".strip() for x in tasks}


def draw_lines(
    lines: list[Line],
    metric: str,
    *out: Path,
    as_intervals: bool = False,
    colours: dict[str, Any] | None = None,
) -> None:
    """Draws the lines with bands for their quartiles.

    With `as_intervals`, the bands are the 95% intervals of the interquartile mean.
    """
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    if len({line.name for line in lines}) == 1:
        lines = [line._replace(name="") if line.swept else line for line in lines]
    titles = list(dict.fromkeys(line.panel for line in lines)) or [""]
    rows, columns = figures.grid(len(titles))
    size = (7, 4.2) if len(titles) == 1 else (3.8 * columns, 2.9 * rows)
    figure = figures.blank(*size)
    panels = dict(zip(titles, figures.panels(figure, len(titles)), strict=True))
    for index, (title, axes) in enumerate(panels.items()):
        axes.set_title(literal(title), fontsize="medium")
        axes.set_xlabel("environment steps" if index + columns >= len(titles) else "")
        axes.set_ylabel("" if index % columns else literal(metric.replace("_", " ")))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params("x", nbins=8 if len(titles) == 1 else 5)

    graded = _graded_setting(lines)
    shades = _colour_bar(figure, list(panels.values()), lines, graded) if graded else {}
    styles, seeds = _styles(lines, graded), dict[str, set[int]]()
    for name in styles.keys() & (colours := colours or {}):
        styles[name]["color"] = colours[name]
    for line in lines:
        axes, style = panels[line.panel], styles[line.label(graded)]
        steps, low, middle, high = quartiles(line.curves, as_intervals)
        if graded in line.swept:
            style = style | {"color": shades[line.swept[graded]], "linewidth": 1, "zorder": 1.9}
        else:
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.2, linewidth=0)
        axes.plot(steps, middle, marker="." if np.isfinite(middle).sum() < 3 else "", **style)
        seeds.setdefault(line.label(graded), set()).add(len(line.curves))
    alike = {line.label(graded) for line in lines if graded in line.swept}
    if len(alike) > len(_DASHES):
        merged = f"{len(alike)} lines of each colour"
        seeds[merged], styles[merged] = set().union(*map(seeds.pop, alike)), styles[min(alike)]
    handles = {_with_seeds(x, seeds[x]): Line2D([], [], **styles[x]) for x in seeds}
    for title, axes in panels.items():
        handles |= _shade_gaps(
            axes, [x for line in lines if line.panel == title for x in line.curves]
        )
    _legend(figure, list(panels.values()), {x: y for x, y in handles.items() if x})
    if as_intervals:
        figure.suptitle("Interquartile mean over seeds, with 95% intervals", fontsize="medium")
    figures.save_figure(figure, *out)


def _graded_setting(lines: list[Line]) -> str | None:
    """Returns the setting with the most values if the sweep needs a colour bar, or else None."""
    swept = [line for line in lines if line.swept]
    if len({line.label() for line in swept}) <= _MOST_COLOURS:
        return None
    names = dict.fromkeys(name for line in swept for name in line.swept)
    return max(names, key=lambda name: len({x.swept[name] for x in swept if name in x.swept}))


def _colour_bar(figure: Any, panels: list[Any], lines: list[Line], name: str) -> dict[str, Any]:
    """Draws a colour bar, and returns each value's colour.

    Colours are assigned by rank, which suits any spacing and values such as none.
    """
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize

    values = sorted(dict.fromkeys(x.swept[name] for x in lines if name in x.swept), key=_number)
    shades = colormaps["viridis"](np.linspace(0, 0.95, len(values)))
    scale = ScalarMappable(Normalize(-0.5, len(values) - 0.5), ListedColormap(shades))
    bar = figure.colorbar(scale, ax=panels, label=literal(name), aspect=30)
    ticks = range(0, len(values), math.ceil(len(values) / 12))
    short = [f"{_number(x):.4g}" if math.isfinite(_number(x)) else literal(x) for x in values]
    bar.set_ticks(ticks, labels=[short[tick] for tick in ticks], fontsize="small")
    return dict(zip(values, shades, strict=True))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.inf


def _styles(lines: list[Line], graded: str | None) -> dict[str, dict[str, Any]]:
    """Returns each label's line style.

    With a colour bar, dash patterns distinguish the other settings, if there are enough patterns.
    """
    shaded = dict.fromkeys(line.label(graded) for line in lines if graded in line.swept)
    plain = dict.fromkeys(line.label() for line in lines if graded not in line.swept)
    palette = ["tab:red", "black", "tab:orange"] if graded else figures.colours(min(len(plain), 20))
    looks = itertools.cycle(itertools.product(_DASHES, palette))
    dashes = _DASHES if len(shaded) <= len(_DASHES) else itertools.repeat("-")
    return {
        **{x: {"color": "0.4", "linestyle": dash} for x, dash in zip(shaded, dashes, strict=False)},
        **{x: {"color": c, "linestyle": dash} for x, (dash, c) in zip(plain, looks, strict=False)},
    }


def _with_seeds(label: str, counts: set[int]) -> str:
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return label if seeds == "1" else f"{label} ({seeds} seeds)" if label else f"{seeds} seeds"


def _shade_gaps(axes: Any, curves: list[Curve]) -> dict[str, Any]:
    """Shades the ranges where rows are missing, and returns their legend entry if there are any."""
    edges = {(start, end) for curve in curves for start, end in gap_edges(curve)}
    patches = [axes.axvspan(*each, color="0.93", zorder=0) for each in edges]
    return {"rows missing": patches[0]} if patches else {}


def _legend(figure: Any, panels: list[Any], handles: dict[str, Any]) -> None:
    labels, style = [literal(x, 60) for x in handles], {"frameon": False, "fontsize": "small"}
    height = sum(label.count("\n") + 1 for label in labels)
    if labels and len(panels) == 1 and height <= _MOST_IN_PANEL:
        panels[0].legend(handles.values(), labels, loc="best", **style)
    elif labels:
        columns = max(1, int(figure.get_figwidth() / (figures.inches_of(labels) + 0.6)))
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(height / columns))
        figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns, **style)
