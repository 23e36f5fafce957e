"""Detects changes to a folder's settings and checkpoints since they were written."""

import tomllib
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl.errors import BadInput
from jaxrl.runs.config import format_2
from jaxrl.runs.config.layers import Config, migrated
from jaxrl.runs.config.naming import own_text_defaults
from jaxrl.runs.store.checkpoints import CONFIG, Checkpoints, Saved
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.metrics import read_metrics
from jaxrl.runs.store.summary import read_summary
from jaxrl.types import Agent

_FREE = ("format", "steps", "devices", "auto_devices", "track")  # `resume` changes these itself


def check_suits(
    saved: Saved, folder: Folder, config: Config, runs: list[int], warn: Callable[[str], None]
) -> None:
    """Raises `BadInput` if the checkpoint holds other runs, or config.toml has lost a setting.

    `warn` is called for each setting that was changed.
    """
    held = saved.record["runs"]
    if held not in (None, runs) or len(saved.record["faults"]) != len(runs):
        raise BadInput(
            f"{saved.path} holds other runs than the {len(runs)} from run {runs[0]} on. Make "
            f"{folder.groups} list the runs of each group as they were trained, as in "
            "[[0, 1], [2]], and keep seeds and [sweep] in config.toml as they were."
        )
    if not saved.config:
        return
    table = migrated(tomllib.loads(saved.config), saved.path / CONFIG)
    then, now = (flat_settings(x, type(config.prototype)) for x in (table, folder.read_table()))
    if lost := [name for name in then if name in config.values and name not in now]:
        raise BadInput(
            f"{folder.config} has lost the setting {lost[0]}. Put its line back from "
            f"{saved.path / CONFIG}."
        )
    if (seed := then.get("seed")) != now.get("seed"):
        raise BadInput(
            f"{folder.line_of('seed')}: the runs began from seed {seed}, which cannot change. Put "
            "that back, and train other seeds in another folder."
        )
    if then.get("count_idle_steps") != now.get("count_idle_steps"):
        raise BadInput(
            f"{folder.line_of('count_idle_steps')}: how a run counts its steps cannot change. Put "
            "that back, or start another run with --init-from."
        )
    if _is_reordered(then, now):
        raise BadInput(
            f"{folder.config} has its [sweep] in another order than the runs were trained in. Put "
            f"it back from {saved.path / CONFIG}."
        )
    for name in then | now:
        if (old := then.get(name, "not set")) != (new := now.get(name, "not set")):
            place = folder.line_of(name.partition(".")[2] or name)
            warn(f"{place}: {name} is {new}, but was {old} at the checkpoint. Taking the new one.")


def _is_reordered(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Returns whether a swept value has moved to other runs.

    Replacing a value in place is allowed.
    """
    old, new = (
        {name: x for name, x in flat.items() if name.startswith("sweep.") and len(x) > 1}
        for flat in (then, now)
    )
    if [(name, len(x)) for name, x in old.items()] != [(name, len(x)) for name, x in new.items()]:
        return True
    return any(x != y and y in old[k] for k in old for x, y in zip(old[k], new[k], strict=True))


def flat_settings(table: Mapping[str, Any], agent: type[Agent]) -> dict[str, Any]:
    """Flattens a table from `read_config` into the settings of a run with this agent class."""
    flat = format_2.former_settings(agent, table) if "format" in table else {}
    for name, value in table.items():
        if not isinstance(value, dict):
            flat[name] = value
        elif name != "env_defaults":
            flat |= {f"{name}.{key}": each for key, each in value.items()}
    spelled = {name.replace("-", "_"): value for name, value in flat.items()}
    unrecorded = {*_FREE, *own_text_defaults(agent, spelled)}
    return {name: value for name, value in spelled.items() if name not in unrecorded}


def check_not_deleted(folder: Folder, groups: list[list[int]]) -> None:
    """Raises `BadInput` if a group of runs has no checkpoint, although it must have had one."""
    unsaved = [
        (checkpoints, runs)
        for number, runs in enumerate(groups)
        if not (checkpoints := Checkpoints(folder.checkpoints, number)).updates()
    ]
    if not unsaved:
        return
    try:
        summary = read_summary(folder.summary, sum(map(len, groups)))
    except BadInput:
        summary = None
    trained = {n for n, run in enumerate(summary["runs"] if summary else []) if run["env_steps"]}
    # A run that was killed before its first checkpoint also has logged rows, but its other files
    # show that it had only just begun. Such a run may start again.
    if summary is None or not folder.groups.exists():
        trained |= {int(row["run"]) for row in read_metrics(folder.metrics)[1]}
    for checkpoints, runs in unsaved:
        if lost := trained.intersection(runs):
            raise BadInput(
                f"Run {min(lost)} has trained, but {checkpoints.path} has no checkpoint. Restore "
                "it from a copy, or repeat the run in another folder with "
                f"--config {folder.config}. `jaxrl plot` and `jaxrl compare` work without it."
            )
