"""What a run folder says of its runs. It needs no checkpoint, and none of the user's code."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl.errors import BadInput
from jaxrl.runs.config.plan import MAX_RUNS
from jaxrl.runs.config.run_settings import LATER, RunSettings
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.metrics import Gap, describe_gaps, gaps, read_metrics
from jaxrl.runs.store.summary import read_summary
from jaxrl.settings import parse_values, settings_of


class Result(NamedTuple):
    """One run."""

    number: int
    seed: int
    overrides: dict[str, Any]  # its swept values
    entry: dict[str, Any] | None  # in summary.json; None if that is missing or damaged
    rows: list[dict[str, str]]  # of metrics.csv, in order
    gaps: list[Gap]


@dataclasses.dataclass(frozen=True)
class Results:
    folder: Folder
    agent: str
    env: str
    settings: dict[str, Any]  # config.toml's table; "env_options" and "sweep" are always there
    columns: list[str]  # of metrics.csv
    runs: list[Result]


def read_results(path: str | os.PathLike[str], warn: Callable[[str], None]) -> Results:
    """`warn` hears of a damaged summary and of missing rows. Other damage raises `BadInput`."""
    folder = Folder(path)
    table: dict[str, Any] = {"env_options": {}} | folder.read_whole_table()
    planned = planned_runs(folder, table)
    try:
        summary = read_summary(folder.summary, len(planned))
    except BadInput as error:
        warn(f"{error} `jaxrl resume` writes it again from the checkpoints.")
        summary = None
    columns, rows = read_metrics(folder.metrics, runs=len(planned), warn=warn)
    each: list[list[dict[str, str]]] = [[] for _ in planned]
    for row in sorted(rows, key=lambda row: int(row["update"])):
        each[int(row["run"])].append(row)
    runs, log_every = [], _run_settings(folder, table).log_every
    for number, (seed, overrides) in enumerate(planned):
        entry = summary and summary["runs"][number]
        end = entry["env_steps"] if entry and entry["status"] == "finished" else 0
        missing = gaps(each[number], log_every, end)
        runs.append(Result(number, seed, overrides, entry, each[number], missing))
    if text := describe_gaps(folder.metrics, {run.number: run.gaps for run in runs}):
        warn(text)
    return Results(folder, table["agent"], table["env"], table, columns, runs)


def planned_runs(folder: Folder, table: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    """Each run's seed and swept values, as the table of its config.toml gives them."""
    for name in ("agent", "env"):
        if not isinstance(table.get(name), str):
            raise BadInput(f'{folder.config} names no {name}. Put back its line {name} = "NAME".')
    settings, sweep = _run_settings(folder, table), table.get("sweep", {})
    lists = isinstance(sweep, dict) and all(x and isinstance(x, list) for x in sweep.values())
    if not lists or settings.seeds * math.prod(map(len, sweep.values())) > MAX_RUNS:
        raise BadInput(f"{folder.config} has a [sweep] that no run can have had. Put it back.")
    return [
        (seed, dict(zip(sweep, values, strict=True)))
        for values in itertools.product(*sweep.values())
        for seed in range(settings.seed, settings.seed + settings.seeds)
    ]


def _run_settings(folder: Folder, table: dict[str, Any]) -> RunSettings:
    known = {k: x for k, x in settings_of(RunSettings).items() if k not in LATER}
    try:
        return RunSettings(**parse_values(known, {k: table[k] for k in known if k in table}))
    except BadInput as error:
        raise BadInput(f"{folder.config}: {error}") from None
