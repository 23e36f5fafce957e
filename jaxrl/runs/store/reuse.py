"""The run setting `reuse`, which replaces an agent's earlier stages with another run's agent."""

import jax
import jax.numpy as jnp

from jaxrl.envs.registry import names_code
from jaxrl.errors import BadInput, warn
from jaxrl.learning.wrapper import AgentWrapper
from jaxrl.runs.config.layers import Config, Run
from jaxrl.runs.config.naming import is_own_agent
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.loading import trained_runs
from jaxrl.training.trainer import handed_over, initial_state
from jaxrl.types import Counter, TrainState


def reused_state(config: Config, runs: list[Run]) -> TrainState:
    """Returns the state that these runs' last stage takes over, with its counts reset to 0."""
    path = config.run.reuse
    assert path is not None
    folder = Folder(path)
    # A folder is not allowed to name code to run, so the user's own agent and environment replace
    # the stored ones.
    both_own = is_own_agent(config.agent) and is_own_agent(folder.read_table().get("agent"))
    stored = folder.read_config(
        config.prototype if both_own else None,
        config.env_source if names_code(config.env) else None,
    )
    [(source, state)] = trained_runs(folder, stored, 0, False, warn)
    agent, trained, zero = source.agent, state.agent, jnp.int32(0)
    while isinstance(agent, AgentWrapper):
        trained, agent = agent.inner(trained), agent.agent
    state = state.replace(agent=trained, updates=zero, env_steps=Counter(zero, zero))
    for run in runs:
        if run.seed == runs[0].seed:
            _check_takes(run, config.run.steps, state, path)
    return state


def _check_takes(run: Run, steps: int, state: TrainState, path: str) -> None:
    stage = run.agent.stages(steps)[-1]
    if stage.hand_over is None:
        raise BadInput("reuse replaces earlier stages, but this agent has none. Leave it out.")
    fresh = initial_state.eval_shape(stage.agent, run.env, jax.random.key(0))
    try:
        jax.eval_shape(lambda fresh: handed_over(stage, state, fresh), fresh)
    except BadInput as error:
        raise BadInput(f"Cannot reuse {path}. {error}") from None
