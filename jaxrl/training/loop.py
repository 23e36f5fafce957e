"""One iteration of the training loop: collect a rollout, learn from it, and report metrics."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.errors import BadInput
from jaxrl.learning.fit import Model
from jaxrl.training import keys
from jaxrl.training.collectors.device import DeviceCollector
from jaxrl.training.collectors.host import HostCollector
from jaxrl.training.keys import Use
from jaxrl.training.rollout import average_persistent
from jaxrl.types import (
    Actors,
    Agent,
    AgentState,
    Env,
    Metrics,
    PyTree,
    TrainState,
    Trajectory,
    avoiding_names,
)

# The metric "fault" is an index into this tuple. It names the first quantity of an iteration that
# was NaN or infinite.
FAULTS = (None, "observation", "reward", "loss", "gradient")

Collected = tuple[Actors, Trajectory]


@functools.partial(jax.jit, static_argnums=4)
def advance(
    agent: Agent,
    env: Env,
    state: TrainState,
    progress: Array,
    axis_name: str | None,
    collected: Collected | None = None,
) -> tuple[TrainState, Metrics, Trajectory]:
    """Runs one iteration, and returns the new state, the metrics and the rollout.

    The function is jitted so that it is traced only once. If `collect` has already been called for
    this state, pass its result as `collected`.
    """
    device = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    actors, trajectory = collected or collect(agent, env, state, progress, device)
    if agent.acts_with_lag and trajectory.acting_log_probs is None:
        raise BadInput(
            "overlap needs the log-probabilities that the built-in `act` records, but this "
            "agent's `act` does not record them. Turn overlap off."
        )
    learn_key = keys.branch(_update_key(state), Use.LEARN)
    agent_state, diagnostics = agent.learn(state.agent, trajectory, learn_key, progress, axis_name)
    actors = actors.replace(env_state=average_persistent(actors.env_state, axis_name))

    ended = trajectory.ended
    totals = (
        trajectory.valid.sum(dtype=jnp.int32),
        ended.sum(dtype=jnp.float32),
        {name: x.sum(where=ended) for name, x in trajectory.episodes.items()},
        _non_finite(trajectory, diagnostics).astype(jnp.int32),
    )
    steps, episodes, sums, faults = totals if axis_name is None else jax.lax.psum(totals, axis_name)
    env_steps = state.env_steps.add(steps)
    metrics = {
        **{f"episode_{name}": total / episodes for name, total in sums.items()},
        "episodes": episodes,
        "env_steps": env_steps.as_float(),
        "fault": jnp.argmax(faults > 0).astype(jnp.int32),
    }
    metrics = avoiding_names(diagnostics, *metrics) | metrics
    acting = acting_weights(state.agent) if agent.acts_with_lag else None
    state = TrainState(agent_state, actors, state.key, state.updates + 1, env_steps, acting)
    return state, metrics, trajectory


def collect(
    agent: Agent, env: Env, state: TrainState, progress: ArrayLike, device: ArrayLike = 0
) -> Collected:
    """Collects one rollout, which is the acting half of an iteration."""
    key = _update_key(state)
    acting = acting_state(state)
    return collector_for(env).collect(agent, acting, state.actors, key, progress, device)


def collector_for(env: Env) -> DeviceCollector | HostCollector:
    """Returns a new collector for `env`, which may be traced. It costs nothing until it is used."""
    return HostCollector(env) if env.on_host else DeviceCollector(env)


def acting_state(state: TrainState) -> AgentState:
    """Returns the agent state that collects the next rollout."""
    return state.agent if state.acting is None else state.agent.replace(shared=state.acting)


def acting_weights(state: AgentState) -> PyTree:
    """Returns what acting may read of an agent's state: `shared`, without the optimisers."""
    return jax.tree.map(
        lambda node: Model(node.params, None) if isinstance(node, Model) else node,
        state.shared,
        is_leaf=lambda node: isinstance(node, Model),
    )


def without_lag(state: TrainState) -> TrainState:
    """Returns the same state, set to collect its next rollout with the latest parameters."""
    return state if state.acting is None else state.replace(acting=acting_weights(state.agent))


def _update_key(state: TrainState) -> Array:
    return jax.random.fold_in(keys.as_key(state.key), state.updates)


def _non_finite(trajectory: Trajectory, diagnostics: Metrics) -> Array:
    """Returns one flag for each entry of FAULTS."""
    losses = [x for name, x in diagnostics.items() if name.endswith("loss")]
    gradients = [x for name, x in diagnostics.items() if name.endswith("grad_norm")]
    steps = trajectory.steps
    watched: tuple[PyTree, ...] = [], steps.obs, (steps.reward, steps.score), losses, gradients
    return jnp.stack([_any_non_finite(tree) for tree in watched])


def _any_non_finite(tree: PyTree) -> Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.array([~jnp.isfinite(x).all() for x in floats], bool).any()
