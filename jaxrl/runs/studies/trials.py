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
from jaxrl.runs.studies.design import FIRST_SEED, Budget, Part, checked
from jaxrl.runs.studies.searches import Proposal, grid, propose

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
    whole = grid(part.searches, budget.trials)
    total = budget.trials if whole is None else len(whole)
    for batch, start in enumerate(range(0, total, budget.parallel_trials)):
        folder = Folder(out / "tuning" / part.path / f"batch-{batch}")
        end = min(start + budget.parallel_trials, total)
        done = [(each, trial.score) for each, trial in zip(proposals, trials, strict=True)]
        stored = folder.path.with_suffix(".json")
        proposals += whole[start:end] if whole else _proposals(part, done, end - start, stored)
        new = [
            {k: x.value(each[k]) for k, x in part.searches.items()} for each in proposals[start:]
        ]
        title = f"trials {start + 1} to {end} of {total}"
        trials += _batch(part, budget, folder, new, trials, None if quiet else title)
    folder = Folder(out / "final" / part.path)
    if not is_over(folder, budget.seeds):
        _say(quiet, part, f"{budget.seeds} fresh seeds")
        settings = part.settings | winner(trials) | {"seed": FIRST_SEED, "seeds": budget.seeds}
        _finish(part, folder, settings, quiet)
    return trials


def winner(trials: list[Trial]) -> dict[str, Any]:
    return max(trials, key=lambda trial: trial[:2]).settings if trials else {}


def _batch(
    part: Part,
    budget: Budget,
    folder: Folder,
    proposed: list[dict[str, Any]],
    earlier: list[Trial],
    title: str | None,
) -> list[Trial]:
    """Trains the settings that are new. Those that cannot be trained count as the worst."""
    known, new = {repr(trial.settings): trial for trial in earlier}, []
    for values in proposed:
        if repr(values) not in known:
            known[repr(values)] = Trial(-math.inf, -math.inf, values)
            try:
                checked(part, values)
                new.append(values)
            except BadInput as error:
                warn(f"{part.method} on {part.task}: {values} counts as the worst trial. {error}")
    if new and not is_over(folder, len(new) * budget.tuning_seeds):
        _say(title is None, part, str(title))
        sweep = {name: [values[name] for values in new] for name in part.searches}
        logs = {
            "log_every": -(-part.settings["steps"] // _LOG_ROWS),
            "tensorboard": False,
        }
        own = {"sweep": sweep, "zip_sweep": True, "seed": 0, "seeds": budget.tuning_seeds}
        _finish(part, folder, logs | part.settings | own, title is None)
    for values, (score, curve) in zip(new, _scores(folder, budget) if new else [], strict=True):
        known[repr(values)] = Trial(score, curve, values)
    return [known[repr(values)] for values in proposed]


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


def _scores(folder: Folder, budget: Budget) -> list[list[float]]:
    """The `score` and the `curve` of each trial in a batch."""
    evaluation = "eval_greedy" if budget.greedy else "eval"
    variants = read_variants(None, folder, warn)
    finals = [x for variant in variants for x in read_finals(variant, evaluation, budget.metric)]
    finals.sort(key=lambda final: final.run.number)
    curves = [curve_of(final.run, f"episode_{budget.metric}")[:, 1] for final in finals]
    figures = [
        (final.score, np.nanmean(curve) if len(curve) else -math.inf)
        for final, curve in zip(finals, curves, strict=True)
    ]
    return np.array(figures, float).reshape(-1, budget.tuning_seeds, 2).mean(1).tolist()


def _say(quiet: bool, part: Part, text: str) -> None:
    if not quiet:
        print(f"{part.method} on {part.task}: {text}", flush=True)
