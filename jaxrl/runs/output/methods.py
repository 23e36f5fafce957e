"""Works out which task and which method a stored run belongs to, from its settings alone."""

import collections
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxrl.agents import AGENTS
from jaxrl.envs.registry import names_code
from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import Config, RunSettings, known_settings
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.results import Result, Results, read_results
from jaxrl.settings import settings_of
from jaxrl.types import Agent

PathLike = str | os.PathLike[str]
Folders = PathLike | Iterable[PathLike] | Mapping[str, PathLike | Iterable[PathLike]]
Values = dict[str, str]  # settings by name, as text
Column = dict["Variant", str | None]  # one setting's values
Item = TypeVar("Item")

_NO_SETTINGS = ("format", "env", "env_options", "env_defaults", "sweep")
# These wrappers change what a score means. The others only change what the agent learns from.
_OF_THE_TASK = ("sticky_actions", "action_repeat", "random_starts", "time_limit")
# These run settings count as part of the method.
_OF_THE_METHOD = ("steps", "count_idle_steps", "reuse", "init_from", "teacher", "dataset")
# These environment options also change only what the agent learns from.
_OF_LEARNING = (
    *("env.observe_randomized", "env.actor_sees_privileged", "env.episodic_life"),
    *("env.clip_rewards", "env.shaped_reward", "env.shaping_horizon"),
)
_MOST_IN_A_NAME = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """The seeds of one folder that had the same settings."""

    results: Results  # of the whole folder
    label: str | None  # the user's name for the folder
    runs: list[Result]
    swept: Values
    task_settings: Values
    settings: Values  # with "agent" and "steps"


def find_folders(folders: Folders) -> list[tuple[str | None, Folder]]:
    """Returns every run folder at or under these paths, once each, with its label."""
    labelled = folders.items() if isinstance(folders, Mapping) else [(None, folders)]
    found: dict[Path, tuple[str | None, Folder]] = {}
    for label, paths in labelled:
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            for folder in list(_runs_under(Folder(path).path)) or [Folder(path)]:
                first = found.setdefault(folder.path.resolve(), (label or None, folder))[0]
                if first != (label or None):
                    raise BadInput(f"{folder.path} is given under two names. Give it once.")
    if not found:
        raise BadInput("Name at least one run folder, or a folder of them.")
    return list(found.values())


def _runs_under(path: Path) -> Iterator[Folder]:
    """Finds the run folders under `path`.

    A run that has lost files is found too, so that reading it reports the loss. A lone config.toml
    above other runs is not a run, but the file that they were started from.
    """
    seen, found = set(), []
    for parent, children, files in os.walk(path, followlinks=True):
        folder, place = Folder(parent), os.path.realpath(parent)
        records = {folder.metrics.name, folder.summary.name} & {*files}
        has_config = folder.config.name in files
        has_trained = records or folder.checkpoints.name in children
        is_run = has_trained if has_config else len(records) == 2
        is_over = is_run or place in seen
        children[:] = [] if is_over else sorted(x for x in children if not x.startswith("."))
        if folder.study.name in files:  # a study's tuning trials must not count as results
            children[:] = [x for x in children if x != "tuning"]
        seen.add(place)
        if is_run or has_config:
            found.append(folder)
    above = {parent for folder in found for parent in folder.path.parents}
    return (folder for folder in found if folder.path not in above)


def read_variants(label: str | None, folder: Folder, warn: Callable[[str], None]) -> list[Variant]:
    """Returns a folder's variants, in the order of its runs."""
    results = read_results(folder.path, warn)
    variants: dict[str, Variant] = {}
    for runs in _grouped(results.runs, lambda run: repr((run.overrides, run.changed))).values():
        swept = {name: _text(x) for name, x in runs[0].overrides.items()}
        values = _stored_values(results.settings | runs[0].changed) | swept
        task = _take_task(values, results.env)
        empty = Variant(results, label, [], swept, task, values)
        variants.setdefault(json.dumps([task, values], sort_keys=True), empty).runs.extend(runs)
    return list(variants.values())


def task_settings(config: Config) -> Values:
    """Returns the settings that determine which task a run with this config belongs to."""
    table = config.values | {"agent": config.agent, "env_options": config.env_options}
    return {k: x for k, x in _take_task(_stored_values(table), config.env).items() if x != "none"}


def _take_task(values: Values, env: str) -> Values:
    """Removes the task's settings from `values` and returns them. The method's settings remain."""
    if values["action_repeat"] == "1" and not _may_repeat(env):
        values["action_repeat"] = "none"
    of_task = [name for name in values if name in _OF_THE_TASK or name.startswith("env.")]
    return {name: values.pop(name) for name in of_task if name not in _OF_LEARNING}


def _may_repeat(env: str) -> bool:
    """Returns whether the task may have its own action repeat, which a repeat of 1 replaces."""
    return env.startswith("playground:") or names_code(env)


def _stored_values(settings: dict[str, Any]) -> Values:
    """Returns the settings and options of a config that affect the method or the task."""
    table = {key.replace("-", "_"): value for key, value in settings.items()}
    table |= {f"env.{name}": x for name, x in settings["env_options"].items()}
    of_the_run = settings_of(RunSettings).keys() - {*_OF_THE_METHOD}
    idle = {*_NO_SETTINGS, *(f"run_{x}" if f"run_{x}" in table else x for x in of_the_run)}
    return {k: _text(x) for k, x in (_defaults(table["agent"]) | table).items() if k not in idle}


def name_tasks(variants: Sequence[Variant], *, swept: bool = True) -> dict[Variant, str]:
    """Names each task by its environment and the options that distinguish it from the others.

    Args:
        swept: Whether swept options count too.
    """
    names = {}
    for env, group in _grouped(variants, lambda x: x.results.env).items():
        ignored = set() if swept else {name for each in group for name in each.swept}
        # An older folder records no defaults, so it is assumed to have had those of the others.
        recorded = {k: x for each in group for k, x in _env_defaults(each).items()}
        full = {each: recorded | _env_defaults(each) | each.task_settings for each in group}
        telling = [name for name in _varying(list(full.values())) if name not in ignored]
        for each in group:
            values = {name.removeprefix("env."): full[each].get(name) for name in telling}
            names[each] = _name(env.removeprefix("from Python: "), values)
    return names


def name_methods(tasks: Mapping[Variant, str], *, swept: bool = True) -> dict[Variant, str]:
    """Names each method by its label or agent, and the settings that distinguish it on a task.

    Args:
        swept: Whether swept settings count too.
    """
    families = _grouped(tasks, lambda x: x.label or x.settings["agent"])
    shortened = {
        x: x if group[0].label else x.split(":")[-1].strip() for x, group in families.items()
    }
    counts, names = collections.Counter(shortened.values()), {}
    for family, group in families.items():
        by_task = list(_grouped(group, tasks.__getitem__).values())
        ignored = set() if swept else {name for each in group for name in each.swept}
        varying = (x for task in by_task for x in _varying([each.settings for each in task]))
        telling = [name for name in dict.fromkeys(varying) if name not in ignored]
        columns = _fewest({name: _shown(name, by_task) for name in telling}, by_task)
        start = shortened[family] if counts[shortened[family]] == 1 else family
        for each in group:
            names[each] = _name(start, {name: column[each] for name, column in columns.items()})
    return {each: names[each] for each in tasks}


def _shown(name: str, by_task: list[list[Variant]]) -> Column:
    """Returns one setting's values, with None for those that depend on the task, as a preset's do.

    A value depends on the task if the tasks do not share it, and no task has more than one such
    value.
    """
    sets = [{each.settings.get(name) for each in task} for task in by_task]
    shared = set.intersection(*(values for values in sets if len(values) > 1))
    own = set().union(*sets) - shared
    if len(own) < 2 or any(len(values & own) > 1 for values in sets):
        own = set()
    values = {each: each.settings.get(name) for task in by_task for each in task}
    return {each: None if value in own else value for each, value in values.items()}


def _fewest(columns: dict[str, Column], by_task: list[list[Variant]]) -> dict[str, Column]:
    """Drops settings that are not needed to tell methods apart within any task.

    A setting is dropped only if it would split a method or make its name too long.
    """

    def count(kept: dict[str, Column], tasks: list[list[Variant]]) -> int:
        return len({tuple(x[each] for x in kept.values()) for task in tasks for each in task})

    for name in sorted(columns, key=lambda x: -count({x: columns[x]}, by_task)):
        rest = {other: column for other, column in columns.items() if other != name}
        is_spare = all(count(rest, [task]) == count(columns, [task]) for task in by_task)
        splits = count(rest, by_task) < count(columns, by_task)
        if is_spare and (splits or len(columns) > _MOST_IN_A_NAME):
            columns = rest
    return columns


def _env_defaults(variant: Variant) -> Values:
    table = {f"env.{k}": x for k, x in variant.results.settings.get("env_defaults", {}).items()}
    return {name: _text(x) for name, x in table.items() if name not in _OF_LEARNING}


@functools.cache
def _defaults(agent: str) -> dict[str, Any]:
    """Returns the defaults, since a folder lacks newer settings and those of disabled wrappers."""
    groups = known_settings(AGENTS.get(agent, Agent)).values()
    return {name: setting.default for group in groups for name, setting in group.items()}


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if value is None or isinstance(value, str):
        return "none" if value is None else value
    return json.dumps(value, separators=(",", ":"), default=str)


def _varying(tables: list[Values]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({table.get(name) for table in tables}) > 1]


def _name(start: str, values: Mapping[str, str | None]) -> str:
    return " ".join([start, *(f"{name}={x}" for name, x in values.items() if x is not None)])


def _grouped(items: Iterable[Item], key: Callable[[Item], str]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
