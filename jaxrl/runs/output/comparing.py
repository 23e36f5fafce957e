"""`compare`, which ranks methods over several tasks, with confidence intervals."""

import math
from pathlib import Path

import numpy as np

from jaxrl.agents import AGENTS
from jaxrl.errors import BadInput, unknown
from jaxrl.runs.output import aggregates, figures
from jaxrl.runs.output.comparison import Comparison, scaled
from jaxrl.runs.output.curves import seed_curves
from jaxrl.runs.output.methods import (
    Folders,
    PathLike,
    find_folders,
    name_methods,
    name_tasks,
    read_variants,
)
from jaxrl.runs.output.plotting import Line, draw_lines
from jaxrl.runs.output.scores import (
    Cells,
    Final,
    Reference,
    check_same_cut,
    observed_range,
    read_finals,
    reference_ranges,
    sort_finals,
)
from jaxrl.runs.output.tables import write_tables

MAX_METHODS = 64
_ENOUGH_SEEDS = 10


def compare(
    folders: Folders,
    out: PathLike | None = None,
    *,
    report: PathLike | None = None,
    baseline: str | None = None,
    reference: Reference | None = None,
    metric: str = "return",
    greedy: bool = False,
    skip_unfinished: bool = False,
    quiet: bool = False,
) -> Comparison:
    """Compares methods over tasks, as `jaxrl compare` does.

    It prints the tables, draws the figure to `out`, and returns the results.

    Args:
        folders: Run folders or folders that contain them, or a dict from a method's name to such
            folders.
        report: A folder to write Markdown and LaTeX tables, learning curves and performance
            profiles to.
        baseline: The method that the others are compared with. The default is the first method
            whose name is exactly that of a built-in agent, or else the first method.
        reference: The scores that are normalised to 0 and 1 on each task, as a dict or a TOML file.
        metric: The metric of the final evaluation to compare. Higher values must be better.
        greedy: Whether to use the evaluation of the greedy policy instead of the sampled one.
        skip_unfinished: Whether to leave out unfinished runs instead of raising an error.
    """
    if out is not None:
        figures.picture_format(Path(out))
    notes: list[str] = []
    variants = [x for found in find_folders(folders) for x in read_variants(*found, notes.append)]
    task_of = name_tasks(variants)
    method_of = name_methods(task_of)
    if (count := len({*method_of.values()})) > MAX_METHODS:
        raise BadInput(f"{count} methods are over the limit of {MAX_METHODS}. Compare fewer.")
    evaluation, metric = "eval_greedy" if greedy else "eval", metric.removeprefix("episode_")
    finals = [x for variant in variants for x in read_finals(variant, evaluation, metric)]
    cells = sort_finals(finals, method_of, task_of, skip_unfinished, notes)

    methods = list(dict.fromkeys(method for method, _ in cells))
    baseline = (
        next((x for x in methods if x in AGENTS), methods[0]) if baseline is None else baseline
    )
    if baseline not in methods:
        raise unknown("baseline", baseline, methods)
    tasks = sorted({task for _, task in cells})
    shared = _shared_tasks(cells, methods, tasks, notes)
    notes += _doubts(cells, tasks)

    runs_on = {t: [x for m in methods for x in cells.get((m, t), [])] for t in tasks}
    for task in tasks:
        check_same_cut(task, runs_on[task])
    seen = {task: observed_range(task, runs_on[task], metric) for task in tasks}
    if reference is not None:
        ranges = reference_ranges(reference, {t: runs_on[t][0].variant.results.env for t in shared})
    else:
        ranges = {task: seen[task] for task in shared} if len(shared) > 1 else {}
    if level := [task for task, (low, high) in ranges.items() if low == high]:
        notes.append(f"All runs have one score, which counts as 0, on {', '.join(level)}.")

    ranked = {key: np.array([x.score for x in cell], float) for key, cell in cells.items()}
    scores = {
        m: {t: np.maximum(ranked[m, t], seen[t][0]) for t in tasks if (m, t) in cells}
        for m in methods
    }
    comparison = Comparison(
        metric=("greedy " if greedy else "") + metric,
        tasks=shared,
        ranges=ranges,
        has_reference=reference is not None,
        baseline=baseline,
        iqm={
            m: aggregates.interquartile_mean([scaled(scores[m][t], ranges.get(t)) for t in shared])
            for m in methods
        },
        improvement={
            m: aggregates.improvement(*([ranked[x, t] for t in shared] for x in (m, baseline)))
            for m in methods
            if m != baseline
        },
        task_iqm={
            m: {t: aggregates.interquartile_mean([x]) for t, x in scores[m].items()}
            for m in methods
        },
        scores={m: {t: x.tolist() for t, x in scores[m].items()} for m in methods},
        diverged={
            m: {t: int((ranked[m, t] == -math.inf).sum()) for t in scores[m]} for m in methods
        },
        notes=notes,
    )
    if not quiet:
        print(comparison)
    if out is not None:
        comparison.draw(out)
    if report is not None:
        _write_report(comparison, cells, metric, Path(report).expanduser())
    return comparison


def _write_report(comparison: Comparison, cells: Cells, metric: str, folder: Path) -> None:
    def pictures(name: str) -> list[Path]:
        return [folder / f"{name}.{kind}" for kind in ("pdf", "png")]

    write_tables(folder / "results", comparison.tables(), comparison.notes)
    comparison.write_json(folder / "results.json")
    comparison.draw(*pictures("comparison"))
    comparison.draw_profiles(*pictures("profiles"))
    column = f"episode_{metric}"
    lines = [
        Line(task, method, {}, seed_curves([final.run for final in cell], column))
        for method in comparison.iqm
        for (own, task), cell in cells.items()
        if own == method
    ]
    colours = dict(zip(comparison.iqm, figures.colours(len(comparison.iqm)), strict=True))
    drawn = [line for line in lines if line.curves]
    draw_lines(drawn, column, *pictures("curves"), as_intervals=True, colours=colours)


def _shared_tasks(
    cells: Cells, methods: list[str], tasks: list[str], notes: list[str]
) -> list[str]:
    """Returns the tasks that every method has. Means over different tasks are not comparable."""
    missing = {task: [m for m in methods if (m, task) not in cells] for task in tasks}
    lacks = "; ".join(f"{task} lacks {', '.join(x)}" for task, x in missing.items() if x)
    if all(missing.values()):
        raise BadInput(
            f"No task has runs of every method: {lacks}. Train what is missing, or say which "
            "folders are one method, as in `jaxrl compare mine=DIR mine=DIR base=DIR`."
        )
    if lacks:
        notes.append(f"Left out of the figures over all tasks: {lacks}.")
    return [task for task in tasks if not missing[task]]


def _is_staged(final: Final) -> bool:
    return any(float(row.get("stage") or 0) for row in final.run.rows[-1:])


def _budget(final: Final) -> float:
    """Returns a run's steps. The setting `steps` leaves out the stages before the last."""
    if final.run.entry and _is_staged(final):
        return final.run.entry["env_steps"]
    return float(final.variant.settings["steps"])


def _doubts(cells: Cells, tasks: list[str]) -> list[str]:
    """Returns notes on anything that makes the comparison unfair or the intervals unreliable."""
    notes, unequal = [], []
    for task in tasks:
        settings = {m: x[0].variant.settings for (m, t), x in cells.items() if t == task}
        idle = [m for m, x in settings.items() if x["count_idle_steps"] == "true"]
        if 0 < len(idle) < len(settings):
            unequal.append(f"on {task}, only {', '.join(idle)} counted idle steps")
        budgets = [(max(map(_budget, cells[method, task])), method) for method in settings]
        (least, poorest), (most, richest) = min(budgets), max(budgets)
        is_rounded = any(_is_staged(cells[method, task][0]) for method in settings)
        if least < (0.99 if is_rounded else 1) * most:  # each stage takes whole updates
            unequal.append(f"on {task}, {richest} had {most:,.0f} steps and {poorest} {least:,.0f}")
    if unequal:
        notes.append(f"Unequal budgets: {'; '.join(unequal)}.")
    (method, task), fewest = min(cells.items(), key=lambda item: len(item[1]))
    if len(fewest) == 1:
        notes.append(f"One seed gives no interval, as for {method} on {task}. Train with --seeds.")
    elif len(fewest) < _ENOUGH_SEEDS:
        notes.append(
            f"With fewer than {_ENOUGH_SEEDS} seeds, intervals tend to be too narrow: "
            f"{method} has {len(fewest)} on {task}."
        )
    return notes
