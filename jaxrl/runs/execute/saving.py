"""`save`: a state from `jaxrl.train` as a run folder."""

import math
import os
from typing import Any

import jax
import numpy as np

from jaxrl.agents import BC
from jaxrl.envs.registry import recipe_of
from jaxrl.errors import BadInput, warn
from jaxrl.learning.wrapper import innermost
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.config.machine import with_choices_recorded
from jaxrl.runs.config.plan import list_runs, stage_programs
from jaxrl.runs.execute.runner import resume
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.runs.store.folder import Folder, write_json, write_whole
from jaxrl.runs.store.logs import Logs
from jaxrl.runs.store.progress import Progress
from jaxrl.training.checks import check_kinds
from jaxrl.training.stacking import select
from jaxrl.training.trainer import check_suits, iterations_for
from jaxrl.types import Agent, Env, TrainState


def save(
    agent: Agent, state: TrainState, env: Env, out: str | os.PathLike[str], **settings: Any
) -> dict[str, Any]:
    """Makes a finished run folder of a state from `jaxrl.train`, and returns its summary.

    The state is evaluated as at the end of any run, and every command then takes the folder. It
    has no learning curve.

    Args:
        state: One run's, or several seeds' from `jax.vmap`.
        env: The environment that it was trained on. If `make_env` made it from a name, the folder
            records that name and the options.
        out: The run folder, which must not hold a run yet.
        settings: Those of a run, such as `seed` for the first seed or `eval_episodes`.
    """
    folder = Folder(out)
    folder.check_name()
    folder.check_unused()
    check_kinds(agent, env)
    if not isinstance(state, TrainState) or np.ndim(state.updates) > 1:
        raise BadInput("save takes the state from jaxrl.train, of one run or one vmap over seeds.")
    state = jax.device_get(state.replace(actors=None) if env.on_host else state)
    state = state if np.ndim(state.updates) else select(jax.tree.map(np.asarray, state), None)
    if not (updates := int(state.updates[0])):
        raise BadInput("This state has not been trained. Save one from jaxrl.train.")

    source, options = recipe_of(env)
    steps = updates * math.prod(agent.batch_shape(env.spec))
    fixed: dict[str, Any] = {"steps": steps, "count_idle_steps": True, "seeds": len(state.updates)}
    path = getattr(agent.dataset, "source", None) if isinstance(innermost(agent), BC) else None  # type: ignore[attr-defined]
    fixed |= {"dataset": path} if isinstance(path, str) else {}
    flags = {"log_every": steps} | settings | fixed | {"env_options": options}
    config = resolve(agent, source, flags=flags, tuned=False)
    runs = list_runs(config)
    check_suits(runs[0].agent, runs[0].env, select(state, 0))
    config = with_choices_recorded(config, [1]).with_env_defaults(runs[0].env)
    stages, text = stage_programs(runs, steps, 1), config.to_toml()
    last, numbers = stages[-1][0], [run.number for run in runs]
    progress = Progress.at_start(state, len(stages) - 1)
    progress.update, progress.iteration = updates, iterations_for(last.agent, env, last.steps)
    place = {"update": updates, "stage": progress.stage, "episode_return": math.nan}
    rows = [{"run": run, "env_steps": n} | place for run, n in enumerate(progress.env_steps)]
    with folder.locked():
        folder.check_unused()
        write_whole(folder.config, text)
        write_json(folder.groups, [numbers])
        logs = Logs(folder, config, warn)
        logs.write(rows, math.nan)
        logs.close()
        progress.save(Checkpoints(folder.checkpoints, 0), [x for _, x in stages], numbers, text)
    return resume(out, env=source, agent=agent, quiet=True)
