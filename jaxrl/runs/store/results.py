"""Reads the results in a run folder. This needs no checkpoint and none of the user's code."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import read_config
from jaxrl.runs.config.plan import MAX_RUNS
from jaxrl.runs.config.run_settings import LATER, RunSettings
from jaxrl.runs.config.sweeps import combinations, count_combinations
from jaxrl.runs.store.checkpoints import CONFIG, Checkpoints
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.metrics import Gap, describe_gaps, gaps, read_metrics
from jaxrl.runs.store.summary import RECORDED, read_summary
from jaxrl.settings import parse_values, settings_of


class Result(NamedTuple):
    """The results of one run."""

    number: int
    seed: int
    overrides: dict[str, Any]  # its swept values
    entry: dict[str, Any] | None  # in summary.json; None if that is missing or damaged
    rows: list[dict[str, str]]  # of metrics.csv, in order
    gaps: list[Gap]
    changed: dict[str, Any]  # the settings it ran with, where config.toml now differs

    def setting(self, results: "Results", name: str) -> Any:
        """Returns the value that one of the `RunSettings` had in this run."""
        table = results.settings | self.changed
        setting = settings_of(RunSettings)[name]
        return setting.parse(table.get(_key(table, name), setting.default))


@dataclasses.dataclass(frozen=True)
class Results:
    folder: Folder
    agent: str
    env: str
    settings: dict[str, Any]  # config.toml's table; "env_options" and "sweep" are always there
    columns: list[str]  # of metrics.csv
    runs: list[Result]


def read_results(path: str | os.PathLike[str], warn: Callable[[str], None]) -> Results:
    """Reads a run folder.

    A damaged summary and missing rows are reported to `warn`. Other damage raises `BadInput`.
    """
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
    saved = _changes_since_checkpoints(folder, table, len(planned))
    for number, (seed, overrides) in enumerate(planned):
        entry = summary and summary["runs"][number]
        own = {_key(table, name): entry[name] for name in RECORDED if entry and name in entry}
        changed = _differing(saved.get(number, {}) | own, table)
        end = entry["env_steps"] if entry and entry["status"] == "finished" else 0
        missing = gaps(each[number], log_every, end)
        runs.append(Result(number, seed, overrides, entry, each[number], missing, changed))
    if text := describe_gaps(folder.metrics, {run.number: run.gaps for run in runs}):
        warn(text)
    return Results(folder, table["agent"], table["env"], table, columns, runs)


def planned_runs(folder: Folder, table: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    """Returns each run's seed and swept values, from summary.json or else from config.toml."""
    for name in ("agent", "env"):
        if not isinstance(table.get(name), str):
            raise BadInput(f'{folder.config} names no {name}. Put back its line {name} = "NAME".')
    settings, sweep = _run_settings(folder, table), table.get("sweep", {})
    zipped = table.get(_key(table, "zip_sweep")) is True
    lists = isinstance(sweep, dict) and all(x and isinstance(x, list) for x in sweep.values())
    if not lists or settings.seeds * count_combinations(sweep, zipped) > MAX_RUNS:
        raise BadInput(f"{folder.config} has an invalid [sweep]. Undo the edit to that table.")
    planned = [
        (seed, overrides)
        for overrides in combinations(sweep, zipped)
        for seed in range(settings.seed, settings.seed + settings.seeds)
    ]
    with contextlib.suppress(BadInput):
        summary = read_summary(folder.summary, len(planned))
        for number, entry in enumerate(summary["runs"] if summary else []):
            if isinstance(entry.get("seed"), int) and isinstance(entry.get("overrides"), dict):
                planned[number] = entry["seed"], _as_in_toml(entry["overrides"], sweep)
    return planned


def _as_in_toml(overrides: dict[str, Any], sweep: dict[str, list[Any]]) -> dict[str, Any]:
    """Restores the swept values that JSON stores as null, which are "none" and infinities."""

    def null(name: str) -> Any:
        return next((x for x in sweep.get(name, []) if x in (math.inf, -math.inf)), "none")

    return {name: null(name) if x is None else x for name, x in overrides.items()}


def _changes_since_checkpoints(
    folder: Folder, table: dict[str, Any], runs: int
) -> dict[int, dict[str, Any]]:
    """Returns, by run, the settings in which its newest checkpoint differs from config.toml."""
    found: dict[int, dict[str, Any]] = {}
    with contextlib.suppress(BadInput):
        for group, members in enumerate(folder.read_groups(runs, lambda _: None) or []):
            checkpoints = Checkpoints(folder.checkpoints, group)
            with contextlib.suppress(BadInput, IndexError):
                then = read_config(checkpoints.path / str(checkpoints.updates()[0]) / CONFIG)
                # These two may be renamed, as when the user's module has moved.
                then |= {"agent": table["agent"], "env": table["env"]}
                found |= dict.fromkeys(members, _differing(then, table))
    return found


def _differing(own: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in own.items() if name != "sweep" and table.get(name) != x}


def _key(table: dict[str, Any], name: str) -> str:
    """Returns a run setting's key, which has a prefix if the agent has a setting of that name."""
    return f"run_{name}" if f"run_{name}" in table else name


def _run_settings(folder: Folder, table: dict[str, Any]) -> RunSettings:
    known = {k: x for k, x in settings_of(RunSettings).items() if k not in LATER}
    try:
        return RunSettings(**parse_values(known, {k: table[k] for k in known if k in table}))
    except BadInput as error:
        raise BadInput(f"{folder.config}: {error}") from None
