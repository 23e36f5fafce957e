"""A study's file, read and checked before anything trains."""

import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxrl.errors import BadInput, unknown
from jaxrl.runs.config.layers import Config, known_settings, resolve
from jaxrl.runs.config.naming import agent_class, is_own_agent, is_own_env, is_own_teacher
from jaxrl.runs.config.plan import list_runs
from jaxrl.runs.execute.teaching import with_teacher
from jaxrl.runs.output.comparing import MAX_METHODS
from jaxrl.runs.output.methods import task_settings
from jaxrl.runs.store.network_settings import with_network_settings
from jaxrl.runs.studies.searches import Search, read_search
from jaxrl.settings import Settings, parse_values, settings_of, static
from jaxrl.training.checks import check
from jaxrl.training.evaluation import figure_names
from jaxrl.types import Env

FIRST_SEED = 100  # of those that score; tuning takes the seeds from 0 up
_FIXED = ("seed", "seeds", "sweep", "zip_sweep", "track")  # the study or the command decides these
_OF_THE_BUDGET = ("steps", "count_idle_steps", "eval_episodes", "eval_max_length", "env_options")


class Budget(Settings):
    """What every method gets on every task."""

    seeds: int = static(10, "Fresh seeds for each winner.", low=1, high=100_000)
    trials: int = static(32, "Settings to try.", low=1, high=10_000)
    tuning_seeds: int = static(1, "Seeds for each trial.", low=1, high=FIRST_SEED)
    parallel_trials: int = static(8, "Trials that are proposed and trained together.", low=1)
    metric: str = static("return", "The figure of the final evaluation to maximise.")
    greedy: bool = static(False, "Score the greedy policy.")
    baseline: str | None = static(None, "The method to improve on; none is the first.")


class Part(NamedTuple):
    """One method on one task. Parts train apart from each other."""

    method: str
    task: str  # its environment
    path: str  # under the study's "tuning" and "final"
    agent: str
    settings: dict[str, Any]  # for `run`
    searches: dict[str, Search]


@dataclasses.dataclass(frozen=True)
class Design:
    budget: Budget
    parts: list[Part]
    reference: dict[str, Any] | None


def read_design(table: Mapping[str, Any], trusted: Collection[str]) -> Design:
    """`trusted` are the names of code that the user has given again."""
    shared = _spelled(table)
    tasks, methods = shared.pop("tasks", None), shared.pop("methods", None)
    if not isinstance(tasks, list) or not tasks:
        raise BadInput('It needs a list of tasks, as in tasks = ["CartPole-v1"].')
    if not isinstance(methods, dict) or not all(isinstance(x, dict) for x in methods.values()):
        methods = {}
    if not 0 < len(methods) <= MAX_METHODS:
        raise BadInput(f"It needs from 1 to {MAX_METHODS} tables such as [methods.PPO].")
    known, reference = settings_of(Budget), shared.pop("reference", None)
    budget = Budget(**parse_values(known, {k: shared.pop(k) for k in known if k in shared}))
    budget = budget.replace(baseline=budget.baseline or next(iter(methods)))
    if budget.baseline not in methods:
        raise unknown("baseline", str(budget.baseline), methods)
    tasks = [_spelled(x) if isinstance(x, dict) else {"env": x} for x in tasks]
    methods = {name: _spelled(method) for name, method in methods.items()}
    _check_trust([shared, *tasks, *methods.values()], trusted)

    parts, seen = [], []
    for number, task in enumerate(tasks):
        found = {}
        for index, (name, method) in enumerate(methods.items()):
            path = f"{_folder(index, name)}/{_folder(number, str(task.get('env')))}"
            try:
                part = _part(name, method, shared, task, path)
                config = _checked_config(part, budget.metric)
                parts.append(_within_budget(part, config))
                found[name] = part.task, task_settings(config)
            except BadInput as error:
                raise BadInput(f"Method {name!r} on {task.get('env')}: {error}") from None
        first, own = next(iter(found.items()))
        if others := [name for name in found if found[name] != own]:
            raise BadInput(
                f"On {own[0]}, {first} and {others[0]} would play different tasks: {own[1]} and "
                f"{found[others[0]][1]}. Set those options for the task."
            )
        if own in seen:
            raise BadInput(f"It lists the task {own[0]} twice. Remove one.")
        seen.append(own)
    return Design(budget, parts, reference)


def _part(
    name: str, method: dict[str, Any], shared: dict[str, Any], task: dict[str, Any], path: str
) -> Part:
    settings = shared | task | method
    agent, env, search = (settings.pop(key, None) for key in ("agent", "env", "search"))
    if not name.strip():
        raise BadInput("Give the method a name.")
    if not isinstance(agent, str) or not isinstance(env, str):
        raise BadInput(
            'Each method needs an agent, as in agent = "ppo", and each task needs an environment, '
            'as in env = "CartPole-v1".'
        )
    if not isinstance(search := search or {}, dict):
        raise BadInput("search is a table, as in search.gamma = { low = 0.9, high = 0.999 }.")
    search = _spelled(search)
    if fixed := [key for key in _FIXED if key in settings]:
        raise BadInput(f"A study cannot set {fixed[0]} there. Leave it out.")
    if own := [key for key in (*_OF_THE_BUDGET, "env") if key in method or key in search]:
        raise BadInput(f"All methods get the same {own[0]}. Set it at the top, or for a task.")
    if "steps" not in settings:
        raise BadInput("It needs a budget, as in steps = 200_000.")
    if both := search.keys() & method.keys():
        raise BadInput(f"{min(both)} is both set and searched. Keep one.")
    groups = known_settings(agent_class(agent))
    names = [
        *settings_of(Budget),
        "preset",
        "env_options",
        *(x for y in groups.values() for x in y),
    ]
    if strange := shared.keys() & settings.keys() - {*names}:
        raise unknown("setting", min(strange), [*names, "tasks", "reference"])
    known = {k: x for title, group in groups.items() if title != "run" for k, x in group.items()}
    if strange := search.keys() - known.keys():
        raise unknown("setting to search", min(strange), known)
    searches = {key: read_search(known[key], given) for key, given in search.items()}
    settings = {key: value for key, value in settings.items() if key not in searches}
    return Part(name, env, path, agent, settings, searches)


def checked(part: Part, values: Mapping[str, Any]) -> tuple[Config, Env]:
    """Raises `BadInput` unless the part can train with these values of its searched settings."""
    flags = part.settings | dict(values)
    preset = flags.pop("preset", None)
    config = with_network_settings(resolve(part.agent, part.task, preset=preset, flags=flags))
    config = with_teacher(config, is_trusted=True)
    [run] = list_runs(config.updated(seeds=1))
    check(run.agent, run.env)
    return config, run.env


def _checked_config(part: Part, metric: str) -> Config:
    """Checks the ends of each range and each choice, and returns the config of the first."""
    first = {name: search.extremes[0] for name, search in part.searches.items()}
    config, env = checked(part, first)
    if metric not in (figures := figure_names(env)):
        raise unknown("metric", metric, figures)
    task, earlier = task_settings(config), _earlier_steps(config)
    for name, search in part.searches.items():
        for value in search.extremes[1:]:
            other = checked(part, first | {name: value})[0]
            if task_settings(other) != task:
                raise BadInput(f"{name} changes the task, so it cannot be searched.")
            if _earlier_steps(other) != earlier:
                raise BadInput(f"{name} changes the number of steps, so it cannot be searched.")
    return config


def _within_budget(part: Part, config: Config) -> Part:
    """Takes the stages before the last out of the budget, since `steps` is the last one's."""
    earlier, steps = _earlier_steps(config), config.run.steps
    if earlier >= steps:
        raise BadInput(
            f"Its earlier stages take {earlier:,} steps of the {steps:,}. Shorten them, or raise "
            "steps."
        )
    return part._replace(settings=part.settings | {"steps": steps - earlier})


def _earlier_steps(config: Config) -> int:
    if config.run.reuse is not None or config.run.init_from is not None:
        return 0
    steps = config.run.steps
    return sum(stage.steps for stage in config.make_agent({}).stages(steps)) - steps


def _check_trust(tables: list[dict[str, Any]], trusted: Collection[str]) -> None:
    kinds = {"agent": is_own_agent, "env": is_own_env, "teacher": is_own_teacher}
    code = [
        (f"--{kind}", name)
        for table in tables
        for kind, is_code in kinds.items()
        for name in (table.get(kind), table.get(f"run_{kind}"))
        if is_code(name) and name not in trusted
    ]
    if flags := [word for pair in dict.fromkeys(code) for word in pair]:
        raise BadInput(
            f"It names code, which a file is not allowed to run. If you trust it, add "
            f"{shlex.join(map(str, flags))} (in Python, list the names in trusted=)."
        )


def _spelled(table: Mapping[str, Any]) -> dict[str, Any]:
    spelled = {key.replace("-", "_"): value for key, value in table.items()}
    if len(spelled) < len(table):
        raise BadInput("A key is given twice, with hyphens and with underscores. Keep one.")
    return spelled


def _folder(number: int, name: str) -> str:
    """Safe on any file system, and unique through its number."""
    return f"{number}-{re.sub('[^A-Za-z0-9_]+', '-', name)[:60].strip('-')}"
