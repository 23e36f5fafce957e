"""Trained agents out of a run folder."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.errors import BadInput
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.config import Config, Run
from jaxrl.runs.folder import Folder
from jaxrl.runs.naming import AgentSource
from jaxrl.runs.plan import list_runs, stage_programs
from jaxrl.runs.standing import Standing
from jaxrl.training.program import select
from jaxrl.training.trainer import start_actors
from jaxrl.types import Agent, TrainState


def load(
    folder: str | os.PathLike[str],
    *,
    run: int = 0,
    best: bool = False,
    env: Any = None,
    agent: AgentSource | None = None,
) -> tuple[Agent, TrainState]:
    """The agent and its whole state, ready for `evaluate` or `train`.

    Args:
        run: Which run of several, as numbered in metrics.csv.
        best: The state with the best score, in place of the latest.
        env: Needed again if the environment is your own code; `agent` likewise.
    """
    paths = Folder(folder)
    [(found, state)] = trained_runs(paths, paths.read_config(agent, env), run, best, warnings.warn)
    if found.env.on_host:
        key = jax.random.fold_in(jax.random.key(found.seed), state.updates)
        indices = jnp.arange(found.agent.batch_shape(found.env.spec)[1])
        state = state.replace(actors=start_actors(found.agent, found.env, key, indices))
    return found.agent, state


def trained_runs(
    folder: Folder, config: Config, number: int | None, best: bool, warn: Callable[[str], None]
) -> Iterator[tuple[Run, TrainState]]:
    """Each run with its saved state, or only the one with this number."""
    path, runs = folder.path, list_runs(config)
    if number is not None and not 0 <= number < len(runs):
        raise BadInput(f"There is no run {number} in {path}. Choose from 0 to {len(runs) - 1}.")
    for index, members in enumerate(folder.read_waves(len(runs)) or [list(range(len(runs)))]):
        if number is not None and number not in members:
            continue
        stages = stage_programs([runs[member] for member in members], config.run.steps, None)
        found = Checkpoints(folder.checkpoints, index).restore(warn)
        if found is None or found[1].record["stage"] < len(stages) - 1:
            raise BadInput(
                f"{path} has no checkpoint of the agent of run {members[0]} yet. "
                "Wait for one, or go on with `jaxrl resume`."
            )
        standing = Standing.from_saved(found[1], [program for _, program in stages])
        for place, member in enumerate(members):
            if number in (None, member):
                if fault := standing.faults[place]:
                    warn(f"Run {member} diverged at update {fault['update']}, and stopped there.")
                state = select(standing.best if best else standing.latest, place)
                yield runs[member], jax.tree.map(jnp.asarray, state)
