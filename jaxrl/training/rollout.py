"""What all collectors share: acting in B environments, and making a window of the rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.training.keys import Use, per_env
from jaxrl.tuning.scans import episode_sums
from jaxrl.types import Actors, Agent, AgentState, Env, PyTree, Scored, Spec, TimeStep, Trajectory

Play = tuple[PyTree, TimeStep]  # the environments' states and their latest rows


def padded_to(agent: Agent, spec: Spec) -> int | None:
    """The length that episodes are padded to. An agent that is not made for teams needs none."""
    return spec.horizon if spec.agents is None or agent.multi_agent else None


def empty_memories(agent: Agent, env: Env, count: int) -> PyTree:
    memory = agent.initial_memory(env.spec)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), memory)


def noise(agent: Agent, env: Env, keys: Array) -> PyTree:
    """`agent.noise` for each of B environments."""
    return jax.vmap(lambda key: agent.noise(env.spec, key))(keys)


def act(
    agent: Agent, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
) -> tuple[Array, PyTree, PyTree]:
    """`agent.act` in each of B environments."""
    state = state.replace(per_env=None)
    return jax.vmap(lambda m, t, n: agent.act(state, m, t, n, greedy))(memory, timestep, noise)


def draws(agent: Agent, env: Env, key: Array, indices: Array, length: int) -> dict[str, PyTree]:
    """[T, B]: the randomness of acting and of stepping, for a whole window."""
    return {
        "act": jax.vmap(lambda k: noise(agent, env, k))(per_env(key, Use.ACT, indices, length)),
        "step": per_env(key, Use.STEP, indices, length),
    }


def window(
    actors: Actors, play: Play, memory: PyTree, rows: TimeStep, action: Array, extras: PyTree
) -> tuple[Actors, Trajectory]:
    """The actors and the trajectory after acting on [T, B] rows, up to `play` and `memory`."""
    env_state, timestep = play
    steps = jax.tree.map(lambda x, last: jnp.concatenate([x, last[None]]), rows, timestep)
    episode, ended, episodes = _tally_window(actors.episode, steps)
    extras, log_probs = extras if isinstance(extras, Scored) else (extras, None)
    memories = actors.memory, memory
    trajectory = Trajectory(steps, action, extras, *memories, ended, episodes, log_probs)
    return Actors(env_state, timestep, memory, episode), trajectory


def tally(
    episode: dict[str, Array], valid: Array, after: TimeStep
) -> tuple[dict[str, Array], Array]:
    """Adds one transition to each episode. Returns all its figures, and whether it is over."""
    stats = {k: v for k, v in after.stats.items() if k not in ("reward", "game_over")}
    figures = {
        "return": episode["return"] + jnp.where(valid, after.score, 0),
        "length": episode["length"] + valid,
        **stats,
    }
    return jax.tree.map(lambda x: x.astype(jnp.float32), figures), valid & after.game_over


def _tally_window(episode: dict[str, Array], steps: TimeStep) -> tuple[Any, Array, Any]:
    after = jax.tree.map(lambda x: x[1:], steps)
    figures, ended = tally(dict.fromkeys(episode, jnp.float32(0)), ~steps.last[:-1], after)
    carried = dict(episode)
    for name in sorted(episode.keys() - after.stats):  # an environment's own figure is no sum
        figures[name], carried[name] = episode_sums(episode[name], figures[name], ended)
    return carried, ended, figures
