"""The result of `compare`, which can be shown as tables and as a figure."""

import dataclasses
import json
import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.runs.output import figures
from jaxrl.runs.output.aggregates import Estimate, profile
from jaxrl.runs.output.figures import literal
from jaxrl.runs.output.methods import PathLike
from jaxrl.runs.output.tables import Table, table_text
from jaxrl.runs.store.folder import write_json

_ROW_INCHES = 0.3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`.

    The dicts are keyed by method, and then by task. An `Estimate` is (value, low, high), where low
    and high bound the 95% confidence interval. IQM stands for interquartile mean.
    """

    metric: str
    tasks: list[str]  # the tasks that every method has, which `iqm` and `improvement` cover
    # Each task's scores for 0 and 1; empty if not normalised.
    ranges: dict[str, tuple[float, float]]
    has_reference: bool  # whether the user gave `ranges`
    baseline: str
    iqm: dict[str, Estimate]
    improvement: dict[str, Estimate]  # the probability of beating the baseline
    task_iqm: dict[str, dict[str, Estimate]]  # of raw scores
    scores: dict[str, dict[str, list[float]]]  # raw, one for each seed
    diverged: dict[str, dict[str, int]]
    notes: list[str]

    def __str__(self) -> str:
        remarks = "\n".join([self._caption(), *(f"Note: {note}" for note in self.notes)])
        return "\n\n".join([*(table_text(*x[:2]) for x in self.tables().values()), remarks])

    def tables(self) -> dict[str, Table]:
        """Returns two tables: "tasks" has the scores on each task, and "overall" those over all."""
        overall = [
            {"method": method, self._title(): _cell(self.iqm[method], 3 if self.ranges else None)}
            | {f"P(beats {self.baseline})": _cell(self.improvement.get(method), 2)}
            for method in self._ranking()
        ]
        by_task = [
            {"task": task, "0 to 1": self._range(task), "method": method}
            | {"seeds": self._seeds(method, task), f"IQM of {self.metric}": _cell(estimates[task])}
            for task in self._all_tasks()
            for method in self._ranking()
            if task in (estimates := self.task_iqm[method])
        ]
        return {"tasks": _table(by_task, self._caption()), "overall": _table(overall, "")}

    def write_json(self, out: PathLike) -> None:
        write_json(Path(out), json.loads(json.dumps(vars(self))))  # tuples become lists

    def draw(self, *out: PathLike) -> None:
        """Draws the statistics over all tasks, and below them the seeds' scores on each task."""
        methods, tasks = self._ranking(), self._all_tasks()
        labels = [literal(method) for method in methods]
        lines = max(label.count("\n") + 1 for label in labels)
        height = 0.9 + len(methods) * max(_ROW_INCHES, 0.18 * lines)
        rows, columns = figures.grid(len(tasks))
        width = max(7.5, 2.7 * columns) + figures.inches_of(labels)
        notes = [self._caption(), *self.notes]
        footer = "\n".join(literal(textwrap.shorten(x, 400), int(16 * width)) for x in notes)
        figure = figures.blank(width, height * (rows + 1) + 0.4 + 0.14 * footer.count("\n"))
        figure.supxlabel(footer, fontsize="x-small", color="0.35", x=0.01, ha="left")
        top, bottom = figure.subfigures(2, height_ratios=[1, rows])
        colours = dict(zip(self.iqm, figures.colours(len(methods)), strict=True))

        overall = figures.panels(top, 2 if self.improvement else 1, sharey=True)
        _intervals(overall[0], methods, self.iqm, colours, self._title())
        if self.improvement:
            title = f"Probability of beating {self.baseline}"
            _intervals(overall[1], methods, self.improvement, colours, title)
            overall[1].axvline(0.5, color="0.4", linewidth=0.8, linestyle="--")
            overall[1].set_xlim(-0.02, 1.02)
        each_task = figures.panels(bottom, len(tasks), sharey=True)
        for axes, task in zip(each_task, tasks, strict=True):
            estimates = {m: x[task] for m, x in self.task_iqm.items() if task in x}
            _intervals(axes, methods, estimates, colours, task)
            axes.set_xlabel(literal(self.metric), fontsize="small")
            for method in estimates:
                scores = self.scores[method][task]
                heights = methods.index(method) + np.linspace(-0.2, 0.2, len(scores) + 2)[1:-1]
                axes.plot(scores, heights, ".", color="0.15", markersize=3, alpha=0.7)
        for axes in (overall[0], each_task[0]):
            axes.set_yticks(range(len(methods)), labels)
            axes.set_ylim(len(methods) - 0.5, -0.5)
        figures.save_figure(figure, *map(Path, out))

    def draw_profiles(self, *out: PathLike) -> None:
        """Draws performance profiles: for each score, the fraction of a method's runs above it."""
        scores = {
            method: [scaled(np.array(each[task]), self.ranges.get(task)) for task in self.tasks]
            for method, each in self.scores.items()
        }
        pooled = np.concatenate([x for each in scores.values() for x in each])
        margin = 0.02 * (np.ptp(pooled) or 1)
        thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, 400)
        figure, axes = figures.new_figure()
        lines = []
        for each, colour in zip(scores.values(), figures.colours(len(scores)), strict=True):
            share, low, high = profile(each, thresholds)
            axes.fill_between(thresholds, low, high, color=colour, alpha=0.2, linewidth=0)
            lines += axes.plot(thresholds, share, color=colour)
        axes.set_title("Performance profiles, with 95% intervals", fontsize="medium")
        axes.set_xlabel(literal("normalised " * bool(self.ranges) + self.metric))
        axes.set_ylabel("share of runs with a higher score")
        axes.legend(lines, map(literal, scores), frameon=False, fontsize="small")
        figures.save_figure(figure, *map(Path, out))

    def _ranking(self) -> list[str]:
        return sorted(self.iqm, key=lambda method: -round(self.iqm[method].value, 9))

    def _all_tasks(self) -> list[str]:
        return sorted({task for tasks in self.scores.values() for task in tasks})

    def _title(self) -> str:
        over = f"over {len(self.tasks)} tasks" if len(self.tasks) > 1 else f"on {self.tasks[0]}"
        return f"IQM of {'normalised ' if self.ranges else ''}{self.metric} {over}"

    def _caption(self) -> str:
        text = "Interquartile means of final evaluations, with 95% stratified bootstrap intervals."
        if self.has_reference:
            return f"{text} Each task's 0 and 1 are the reference scores."
        own = " On each task, 0 is the lowest first or final score, and 1 the highest final one."
        return text + own if self.ranges else text

    def _range(self, task: str) -> str:
        return "{:.5g} to {:.5g}".format(*self.ranges[task]) if task in self.ranges else ""

    def _seeds(self, method: str, task: str) -> str:
        lost = self.diverged[method][task]
        return f"{len(self.scores[method][task])}" + (f" ({lost} diverged)" if lost else "")


def scaled(scores: np.ndarray, span: tuple[float, float] | None) -> np.ndarray:
    return scores if span is None else (scores - span[0]) / (span[1] - span[0] or 1)


def _table(rows: list[dict[str, str]], caption: str) -> Table:
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(columns, [[row[name] for name in columns] for row in rows], caption)


def _cell(estimate: Estimate | None, decimals: int | None = None) -> str:
    """Formats an estimate, by default with four significant digits in its largest number."""
    if estimate is None:
        return ""
    if decimals is None:
        decimals = max(0, 3 - math.floor(math.log10(np.nanmax(np.abs(estimate)) or 1) + 1e-9))
    value, low, high = (f"{x:z.{decimals}f}" for x in estimate)
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"


def _intervals(
    axes: Any, methods: list[str], estimates: dict[str, Estimate], colours: Any, title: str
) -> None:
    """Draws a bar for each interval, with a line at the estimate."""
    for method, (value, low, high) in estimates.items():
        row = methods.index(method)
        if not math.isnan(low):
            axes.barh(row, high - low, 0.6, low, color=colours[method], alpha=0.6)
        axes.vlines(value, row - 0.3, row + 0.3, color="black", linewidth=1.5)
    axes.set_title(literal(title), fontsize="medium")
    axes.use_sticky_edges = False
    axes.locator_params("x", nbins=5)
    axes.grid(False, axis="y")
    axes.tick_params("y", length=0)
