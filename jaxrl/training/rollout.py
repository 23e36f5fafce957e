"""Code that all collectors share: resetting B environments, acting, and assembling a rollout."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.training.keys import Use, from_user, per_env
from jaxrl.tuning.scans import episode_sums
from jaxrl.types import (
    Actors,
    Agent,
    AgentState,
    Env,
    Persistent,
    PyTree,
    Spec,
    TimeStep,
    Trajectory,
    WithLogProb,
)

Play = tuple[PyTree, TimeStep]  # the environments' states and their latest time steps
_NO_FIGURES = ("reward", "agent_rewards", "game_over")  # these stats are read in other ways


def padded_to(agent: Agent, spec: Spec) -> int | None:
    """Returns the length that episodes are padded to, or None.

    A single-agent method needs no padding in a multi-agent environment.
    """
    return spec.horizon if spec.agents is None or agent.multi_agent else None


def start(agent: Agent, env: Env, reset: Callable[..., Play], key: Array, indices: Array) -> Actors:
    """Starts new episodes, with empty memories, in the environments with these global indices."""
    state, timestep = reset(per_env(from_user(key), Use.START, indices), 0.0)
    memory = empty_memories(agent, env, len(indices))
    return Actors(share_persistent(state, state), timestep, memory, empty_sums(timestep))


def empty_memories(agent: Agent, env: Env, count: int) -> PyTree:
    memory = agent.initial_memory(env.spec)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), memory)


def noise(agent: Agent, env: Env, keys: Array) -> PyTree:
    """Calls `agent.noise` for each of B environments."""
    return jax.vmap(lambda key: agent.noise(env.spec, key))(keys)


def act(
    agent: Agent, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
) -> tuple[Array, PyTree, PyTree]:
    """Calls `agent.act` for each of B environments."""
    state = state.replace(per_env=None)
    return jax.vmap(lambda m, t, n: agent.act(state, m, t, n, greedy))(memory, timestep, noise)


def draws(agent: Agent, env: Env, key: Array, indices: Array, length: int) -> dict[str, PyTree]:
    """Draws the randomness for acting and stepping in a whole rollout, with shape [T, B]."""
    return {
        "act": jax.vmap(lambda k: noise(agent, env, k))(per_env(key, Use.ACT, indices, length)),
        "step": per_env(key, Use.STEP, indices, length),
    }


def window(
    actors: Actors, play: Play, memory: PyTree, rows: TimeStep, action: Array, extras: PyTree
) -> tuple[Actors, Trajectory]:
    """Returns the actors and the trajectory at the end of a rollout.

    `rows` holds the [T, B] time steps that were acted on. `play` and `memory` are the environments
    and the agent's memory after the last action.
    """
    env_state, timestep = play
    steps = jax.tree.map(lambda x, last: jnp.concatenate([x, last[None]]), rows, timestep)
    episode, ended, episodes = _tally_window(actors.episode, steps)
    extras, log_probs = extras if isinstance(extras, WithLogProb) else (extras, None)
    memories = actors.memory, memory
    trajectory = Trajectory(steps, action, extras, *memories, ended, episodes, log_probs)
    return Actors(env_state, timestep, memory, episode), trajectory


def empty_sums(timestep: TimeStep) -> dict[str, Array]:
    """Returns zero sums for episodes that have just begun, one for each environment."""
    return {name: jnp.zeros(timestep.last.shape, jnp.float32) for name in _terms(timestep)}


def tally(
    episode: dict[str, Array], valid: Array, after: TimeStep
) -> tuple[dict[str, Array], Array]:
    """Adds one transition to each episode, and returns its statistics and whether it has ended."""
    stats = {k: v for k, v in after.stats.items() if k not in _NO_FIGURES}
    sums = {name: episode[name] + jnp.where(valid, x, 0) for name, x in _terms(after).items()}
    return jax.tree.map(lambda x: x.astype(jnp.float32), sums | stats), valid & after.game_over


def persistent(tree: PyTree) -> list[Persistent]:
    """Returns the persistent parts of an environment state."""
    return list(filter(_is_persistent, jax.tree.leaves(tree, is_leaf=_is_persistent)))


def with_persistent(tree: PyTree, parts: list[Persistent]) -> PyTree:
    """Returns `tree` with its persistent parts replaced."""
    remaining = iter(parts)
    return jax.tree.map(
        lambda x: next(remaining) if _is_persistent(x) else x, tree, is_leaf=_is_persistent
    )


def share_persistent(state: PyTree, source: PyTree) -> PyTree:
    """Gives all environments of `state` the persistent parts of the first one in `source`."""
    parts = jax.tree.map(
        lambda own, given: jnp.broadcast_to(given[0], own.shape),
        persistent(state),
        persistent(source),
    )
    return with_persistent(state, parts)


def average_persistent(state: PyTree, axis_name: str | None) -> PyTree:
    """Averages the persistent parts over environments and devices."""
    means = jax.tree.map(lambda x: x.mean(0, keepdims=True), persistent(state))
    return share_persistent(state, means if axis_name is None else jax.lax.pmean(means, axis_name))


def _is_persistent(node: Any) -> bool:
    return isinstance(node, Persistent)


def _terms(row: TimeStep) -> dict[str, ArrayLike]:
    """Returns what a time step adds to its episode's sums, including a return for each agent."""
    rewards = row.stats.get("agent_rewards", row.reward)
    each = jnp.unstack(rewards, axis=-1) if rewards.ndim > row.last.ndim else ()
    agents = {f"agent_{number}_return": x for number, x in enumerate(each)}
    return {"return": row.score, "length": 1, **agents}


def _tally_window(episode: dict[str, Array], steps: TimeStep) -> tuple[Any, Array, Any]:
    after = jax.tree.map(lambda x: x[1:], steps)
    figures, ended = tally(dict.fromkeys(episode, jnp.float32(0)), ~steps.last[:-1], after)
    summed = sorted(episode.keys() - after.stats)  # an environment's own statistics are not summed
    if not summed:
        return episode, ended, figures
    starts, terms = (jnp.stack([each[name] for name in summed]) for each in (episode, figures))
    sums, carried = jax.vmap(episode_sums, (0, 0, None))(starts, terms, ended)
    figures |= dict(zip(summed, sums, strict=True))
    return episode | dict(zip(summed, carried, strict=True)), ended, figures
