"""The final scores of stored runs, by method and task, and the ranges that normalise them."""

import collections
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.errors import BadInput, unknown
from jaxrl.runs.config.layers import read_config
from jaxrl.runs.output.curves import curve_of
from jaxrl.runs.output.methods import PathLike, Variant
from jaxrl.runs.store.results import Result

Reference = PathLike | Mapping[str, Sequence[float]]


class Final(NamedTuple):
    """How one run ended."""

    variant: Variant
    run: Result
    score: float | None  # None if it is unfinished, and -inf if it diverged


Cells = dict[tuple[str, str], list[Final]]  # by method and task


def final_score(entry: Mapping[str, Any], evaluation: str, metric: str) -> float:
    """Returns an ended run's score, or -inf if it diverged in training or in evaluation."""
    value = None if entry["status"] == "diverged" else entry[evaluation][metric]
    return float(value) if value is not None and math.isfinite(value) else -math.inf


def read_finals(variant: Variant, evaluation: str, metric: str) -> list[Final]:
    def score(entry: dict[str, Any] | None) -> float | None:
        if entry is None or entry["status"] not in ("finished", "diverged"):
            return None
        if entry["status"] == "finished" and metric not in (figures := entry.get(evaluation) or {}):
            raise unknown(f"metric in {variant.results.folder.summary}:", metric, figures)
        return final_score(entry, evaluation, metric)

    return [Final(variant, run, score(run.entry)) for run in variant.runs]


def sort_finals(
    finals: list[Final],
    methods: Mapping[Variant, str],
    tasks: Mapping[Variant, str],
    skip_unfinished: bool,
    notes: list[str],
) -> Cells:
    """Groups the scores by method and task, counting each seed once.

    Runs that are left out or treated specially are listed in `notes`.
    """
    if unfinished := [each for each in finals if each.score is None]:
        if not skip_unfinished or len(unfinished) == len(finals):
            skip = "" if skip_unfinished else ", or leave them out with --skip-unfinished"
            raise BadInput(
                f"Not finished, as far as summary.json shows: {_listed(unfinished)}. "
                f"Let `jaxrl resume` finish them{skip}."
            )
        notes.append(f"Unfinished, and left out: {_listed(unfinished)}.")
    seeds: dict[tuple[str, str], dict[int, Final]] = {}
    copies = []
    for final in (each for each in finals if each.score is not None):
        method, task = methods[final.variant], tasks[final.variant]
        first = seeds.setdefault((method, task), {}).setdefault(final.run.seed, final)
        if first.score != final.score:
            raise BadInput(
                f"{_listed([first, final])}: both are seed {final.run.seed} of {method} on {task}, "
                "with different scores. If they are different methods, name them, as in "
                "`jaxrl compare old=DIR new=DIR`. Otherwise leave one out."
            )
        copies += [final] if first is not final else []
    if copies:
        notes.append(f"Repeats of a seed and its score, counted once: {_listed(copies)}.")
    cells = {key: list(found.values()) for key, found in seeds.items()}
    if diverged := [x for cell in cells.values() for x in cell if x.score == -math.inf]:
        notes.append(
            f"Diverged, and counted with the task's lowest score and as beaten by every "
            f"finished run: {_listed(diverged)}."
        )
    return cells


def check_same_cut(task: str, finals: list[Final]) -> None:
    """Raises `BadInput` unless all evaluations on a task had the same limit on episode length."""
    cuts = {
        x.run.setting(x.variant.results, "eval_max_length"): x.variant.results.folder.path
        for x in finals
        if x.score != -math.inf
    }
    if len(cuts) > 1:
        told = " and ".join(f"after {cut:,} steps in {path}" for cut, path in cuts.items())
        raise BadInput(
            f"On {task}, --eval-max-length cut the episodes {told}. Set one eval_max_length in "
            "their config.toml, and `jaxrl resume` evaluates them again."
        )


def observed_range(task: str, finals: list[Final], metric: str) -> tuple[float, float]:
    """Returns the range from the lowest first or final score of any run to the highest final score.

    A run's first logged score stands for an untrained policy. Without it, two methods that both
    solve a task would be stretched to opposite ends of the scale.
    """
    scores = [x.score for x in finals if x.score is not None and math.isfinite(x.score)]
    curves = [curve_of(each.run, f"episode_{metric}") for each in finals]
    firsts = [curve[0, 1] for curve in curves if len(curve) and math.isfinite(curve[0, 1])]
    if not scores + firsts:
        raise BadInput(f"Every run on {task} diverged before it had a score. Leave the task out.")
    low = float(min(scores + firsts))
    return low, max(scores, default=low)


def reference_ranges(
    reference: Reference, envs: Mapping[str, str]
) -> dict[str, tuple[float, float]]:
    """Returns the user's scores for 0 and 1 on each task, found by task or environment name."""
    given = reference if isinstance(reference, Mapping) else read_config(str(reference))
    ranges = {}
    for task, env in envs.items():
        try:
            low, high = map(float, np.asarray(given.get(task, given.get(env)), float))
        except (TypeError, ValueError):
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise BadInput(
                f"The reference needs a low and a higher score for {task}, such as a random "
                f"policy's and an expert's: {json.dumps(task, ensure_ascii=False)} = [0, 100]"
            )
        ranges[task] = low, high
    return ranges


def _listed(finals: list[Final]) -> str:
    by_folder = collections.defaultdict(list)
    for final in finals:
        by_folder[final.variant.results.folder.path].append(str(final.run.number))
    return "; ".join(
        f"{len(runs)} runs of {path}" if len(runs) > 5 else f"{path} run {', '.join(runs)}"
        for path, runs in by_folder.items()
    )
