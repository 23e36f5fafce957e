"""Loads trained agents and their environments from a run folder."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.envs.wrapping import Wrapping
from jaxrl.errors import BadInput
from jaxrl.learning.replay import with_replays
from jaxrl.runs.config.layers import Config, Run, resolve
from jaxrl.runs.config.naming import AgentSource
from jaxrl.runs.config.plan import list_runs, make_groups, seeded_env, stage_programs
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.runs.store.edits import check_not_deleted, check_suits
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.progress import Progress
from jaxrl.runs.store.results import planned_runs
from jaxrl.settings import settings_of
from jaxrl.training.stacking import select
from jaxrl.training.trainer import with_actors
from jaxrl.types import Agent, Env, TrainState


def load(
    folder: str | os.PathLike[str],
    *,
    run: int = 0,
    best: bool = False,
    env: Any = None,
    agent: AgentSource | None = None,
) -> tuple[Agent, TrainState]:
    """Returns a run's agent and its whole training state, ready for `evaluate` or `train`.

    Args:
        run: The number of the run, as in metrics.csv, if the folder holds several.
        best: Whether to load the state with the best score instead of the latest one.
        env: The environment, which must be given again if it is your own code. The same holds for
            `agent`.
    """
    paths = Folder(folder)
    [(found, state)] = trained_runs(paths, paths.read_config(agent, env), run, best, warnings.warn)
    key = jax.random.fold_in(jax.random.key(found.seed), state.updates)
    return found.agent, with_actors(found.agent, found.env, state, key)


def load_env(folder: str | os.PathLike[str], *, run: int = 0, env: Any = None) -> Env:
    """Returns the environment that a run trained on, with its options, swept values and wrappers.

    This needs neither a checkpoint nor the agent.

    Args:
        env: The environment, which must be given again if it is your own code.
    """
    paths = Folder(folder)
    table = paths.read_whole_table()
    planned = planned_runs(paths, table)
    _check_number(paths, run, len(planned))
    own = {"env", "env_options", "env_defaults", *settings_of(Wrapping)}
    swept = {k: [x] for k, x in planned[run][1].items() if k in own or k.startswith("env.")}
    file = {name: value for name, value in table.items() if name in own} | {"sweep": swept}
    file |= {name: table[f"run_{name}"] for name in own if f"run_{name}" in table}
    config = resolve(Agent, env, file=file, tuned=False)
    overrides = {name: value for name, [value] in config.sweep.items()}
    return seeded_env(config, overrides, planned[0][0])


def trained_runs(
    folder: Folder, config: Config, number: int | None, best: bool, warn: Callable[[str], None]
) -> Iterator[tuple[Run, TrainState]]:
    """Yields each run with its saved state, or only the run with this number."""
    runs, warn = list_runs(config), functools.cache(warn)
    if number is not None:
        _check_number(folder, number, len(runs))
    groups = folder.read_groups(len(runs), warn) or [x.numbers for x in make_groups(config, runs)]
    for index, members in enumerate(groups):
        if number is not None and number not in members:
            continue
        stages = stage_programs([runs[member] for member in members], config.run.steps, None)
        saved = Checkpoints(folder.checkpoints, index).restore(warn, to_train=False)
        if saved is None:
            check_not_deleted(folder, groups)
        if saved is None or saved.record["stage"] < len(stages) - 1:
            raise BadInput(
                f"{folder.path} has no checkpoint of the agent of run {members[0]} yet. Wait for "
                "one, or continue the run with `jaxrl resume`."
            )
        check_suits(saved, folder, config, members, warn)
        progress = Progress.from_saved(saved, [program for _, program in stages], warn)
        for place, member in enumerate(members):
            if number in (None, member):
                if fault := progress.faults[place]:
                    warn(f"Run {member} diverged at update {fault['update']}, and stopped there.")
                state = select(progress.latest, place)
                state = with_replays(select(progress.best, place), state) if best else state
                yield runs[member], jax.tree.map(jnp.asarray, state)


def _check_number(folder: Folder, number: int, runs: int) -> None:
    if not 0 <= number < runs:
        raise BadInput(f"There is no run {number} in {folder.path}. Choose from 0 to {runs - 1}.")
