"""One iteration of the one loop: act for a window, learn from it, and report."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.callbacks import surfaced
from jaxrl.training import batching, keys
from jaxrl.training.keys import Use
from jaxrl.training.rollout import rollout
from jaxrl.tuning.runs import in_turn
from jaxrl.types import Actors, Agent, Env, Metrics, PyTree, TrainState, Trajectory

# What the metric "fault" indexes: the first quantity of an iteration that was not finite.
FAULTS = (None, "observation", "reward", "loss", "gradient")


def iterate(
    agent: Agent,
    env: Env,
    state: TrainState,
    progress: ArrayLike = 0.0,
    axis_name: str | None = None,
) -> tuple[TrainState, Metrics]:
    """Runs one iteration, for people who write their own outer loop.

    Args:
        state: From `init`, `train` or an earlier call.
        progress: How far the run has come, from 0 to 1. It drives annealing and curricula.
        axis_name: The mapped axis over which the environments are split, if any.

    Returns:
        The new state, and scalar metrics: the agent's diagnostics; "episodes", how many ended,
        with their means "episode_return" and "episode_length" (NaN if none did); "env_steps", the
        valid transitions so far; and "fault", an index into `jaxrl.training.FAULTS`.
    """
    arguments = agent, env, state, jnp.asarray(progress, jnp.float32), axis_name
    return (surfaced(advance, *arguments) if env.on_host else advance(*arguments))[:2]


@functools.partial(jax.jit, static_argnums=4)
def advance(
    agent: Agent, env: Env, state: TrainState, progress: Array, axis_name: str | None
) -> tuple[TrainState, Metrics, Trajectory]:
    """`iterate`, which also returns the window. It is jitted so that it is traced only once."""
    device = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    actors, trajectory = collect(agent, env, state, progress, device)
    learn_key = keys.branch(_update_key(state), Use.LEARN)
    learn = in_turn(lambda agent, *arguments: agent.learn(*arguments, axis_name))
    agent_state, diagnostics = learn(agent, state.agent, trajectory, learn_key, progress)
    actors = actors.replace(env_state=batching.average_persistent(actors.env_state, axis_name))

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
        **diagnostics,
        **{f"episode_{name}": total / episodes for name, total in sums.items()},
        "episodes": episodes,
        "env_steps": env_steps.high * 2.0**30 + env_steps.low,
        "fault": jnp.argmax(faults > 0).astype(jnp.int32),
    }
    state = TrainState(agent_state, actors, state.key, state.updates + 1, env_steps)
    return state, metrics, trajectory


def collect(
    agent: Agent, env: Env, state: TrainState, progress: ArrayLike, device: ArrayLike = 0
) -> tuple[Actors, Trajectory]:
    """The acting half of an iteration."""
    return rollout(agent, env, state.agent, state.actors, _update_key(state), progress, device)


def _update_key(state: TrainState) -> Array:
    return jax.random.fold_in(keys.as_key(state.key), state.updates)


def _non_finite(trajectory: Trajectory, diagnostics: Metrics) -> Array:
    """One flag for each of FAULTS."""
    losses = [x for name, x in diagnostics.items() if name.endswith("loss")]
    gradients = [x for name, x in diagnostics.items() if name.endswith("grad_norm")]
    steps = trajectory.steps
    watched: tuple[PyTree, ...] = [], steps.obs, (steps.reward, steps.score), losses, gradients
    return jnp.stack([_any_non_finite(tree) for tree in watched])


def _any_non_finite(tree: PyTree) -> Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.array([~jnp.isfinite(x).all() for x in floats], bool).any()
