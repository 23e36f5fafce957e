"""Trains one part of a study: its trials in batches, and then the winner on fresh seeds.

Each batch is a run folder with a sweep, so it stops and resumes like any other run.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.errors import BadInput, warn
from jaxrl.runs.config.naming import is_own_teacher
from jaxrl.runs.execute.runner import resume, run
from jaxrl.runs.output.curves import curve_of
from jaxrl.runs.output.methods import read_variants
from jaxrl.runs.output.scores import read_finals
from jaxrl.runs.store.folder import Folder, write_json
from jaxrl.runs.store.summary import read_summary
from jaxrl.runs.studies.design import FIRST_SEED, Budget, Part
from jaxrl.runs.studies.searches import Proposal, propose

_LOG_ROWS = 10  # of a trial


class Trial(NamedTuple):
    """Trials rank by their score, and where that is equal, by how soon they learned."""

    score: float  # the mean over its seeds; -inf if one diverged
    curve: float  # the mean of what training logged
    settings: dict[str, Any]


def train(part: Part, budget: Budget, out: Path, quiet: bool) -> list[Trial]:
    """Does whatever is still to do, and returns the trials."""
    proposals: list[Proposal] = []
    trials: list[Trial] = []
    for batch, start in enumerate(
        range(0, budget.trials * bool(part.searches), budget.parallel_trials)
    ):
        folder = Folder(out / "tuning" / part.path / f"batch-{batch}")
        count = min(budget.parallel_trials, budget.trials - start)
        done = [(each, trial.score) for each, trial in zip(proposals, trials, strict=True)]
        proposals += (new := _proposals(part, done, count, folder.path.with_suffix(".json")))
        sweep = {name: [x.value(each[name]) for each in new] for name, x in part.searches.items()}
        rows = {
            "log_every": -(-int(float(part.settings["steps"])) // _LOG_ROWS),
            "tensorboard": False,
        }
        settings = rows | part.settings | {"sweep": sweep, "zip_sweep": True}
        if not is_over(folder, count * budget.tuning_seeds):
            _say(quiet, part, f"trials {start + 1} to {start + count} of {budget.trials}")
            _finish(part, folder, settings | {"seed": 0, "seeds": budget.tuning_seeds}, quiet)
        trials += _scored(folder, budget, sweep)
    folder = Folder(out / "final" / part.path)
    if not is_over(folder, budget.seeds):
        _say(quiet, part, f"{budget.seeds} fresh seeds")
        settings = part.settings | winner(trials) | {"seed": FIRST_SEED, "seeds": budget.seeds}
        _finish(part, folder, settings, quiet)
    return trials


def winner(trials: list[Trial]) -> dict[str, Any]:
    return max(trials, key=lambda trial: trial[:2]).settings if trials else {}


def _proposals(part: Part, done: Any, count: int, path: Path) -> list[Proposal]:
    """They are stored first, so that another version of Optuna cannot change a study."""
    if not path.exists():
        write_json(path, propose(part.searches, done, count))
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise BadInput(f"{path} is damaged. Restore it, or delete the folder it is in.") from None


def is_over(folder: Folder, runs: int) -> bool:
    try:
        summary = read_summary(folder.summary, runs)
    except BadInput:  # resuming writes it again
        return False
    return summary is not None and {x["status"] for x in summary["runs"]} <= {
        "finished",
        "diverged",
    }


def _finish(part: Part, folder: Folder, settings: dict[str, Any], quiet: bool) -> None:
    if folder.config.exists():
        teacher = settings.get("teacher") if is_own_teacher(settings.get("teacher")) else None
        summary = resume(folder.path, agent=part.agent, env=part.task, quiet=quiet, teacher=teacher)
    else:
        summary = run(part.agent, part.task, folder.path, quiet=quiet, **settings)
    if any(each["status"] == "interrupted" for each in summary["runs"]):
        raise KeyboardInterrupt


def _scored(folder: Folder, budget: Budget, sweep: dict[str, list[Any]]) -> list[Trial]:
    evaluation = "eval_greedy" if budget.greedy else "eval"
    variants = read_variants(None, folder, warn)
    finals = [x for variant in variants for x in read_finals(variant, evaluation, budget.metric)]
    finals.sort(key=lambda final: final.run.number)
    curves = [curve_of(final.run, f"episode_{budget.metric}")[:, 1] for final in finals]
    figures = [
        (final.score, np.nanmean(curve) if len(curve) else -math.inf)
        for final, curve in zip(finals, curves, strict=True)
    ]
    means = np.array(figures, float).reshape(-1, budget.tuning_seeds, 2).mean(1).tolist()
    return [
        Trial(score, curve, {name: values[number] for name, values in sweep.items()})
        for number, (score, curve) in enumerate(means)
    ]


def _say(quiet: bool, part: Part, text: str) -> None:
    if not quiet:
        print(f"{part.method} on {part.task}: {text}", flush=True)
