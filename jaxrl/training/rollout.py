"""Acting: T steps in B environments, as one scan."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.training import batching, keys
from jaxrl.training.keys import Use
from jaxrl.tuning import rollouts
from jaxrl.tuning.memory import size_in_bytes
from jaxrl.tuning.scans import episode_sums
from jaxrl.types import Actors, Agent, AgentState, Env, PyTree, TimeStep, Trajectory


def start(agent: Agent, env: Env, key: Array, indices: Array) -> Actors:
    """New episodes and empty memories for the environments with these global indices."""
    state, timestep = batching.reset(env, keys.per_env(key, Use.START, indices), 0.0)
    memory = empty_memories(agent, env, len(indices))
    episode = {name: jnp.zeros(len(indices), jnp.float32) for name in ("return", "length")}
    return Actors(batching.share_persistent(state, state), timestep, memory, episode)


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


def rollout(
    agent: Agent,
    env: Env,
    state: AgentState,
    actors: Actors,
    key: Array,
    progress: ArrayLike,
    device: ArrayLike = 0,
) -> tuple[Actors, Trajectory]:
    """Plays one window in the environments of the given device."""
    length, count = agent.batch_shape(env.spec)[0], len(actors.timestep.last)
    indices = device * count + jnp.arange(count)
    draws = {
        "act": jax.vmap(lambda k: noise(agent, env, k))(
            keys.per_env(key, Use.ACT, indices, length)
        ),
        "step": keys.per_env(key, Use.STEP, indices, length),
        "reset": keys.per_env(key, Use.RESET, indices, length),
        "time": jnp.arange(length),
    }
    play = actors.env_state, actors.timestep
    if not env.on_host and rollouts.resets_early(size_in_bytes(play), length, count):
        draws["fresh"] = jax.vmap(lambda k: batching.reset(env, k, progress))(draws["reset"])

    def step(carry: tuple[batching.Play, PyTree], draw: dict[str, Any]) -> tuple[Any, Any]:
        play, memory = carry
        timestep = play[1]
        action, memory, extras = act(agent, state, memory, timestep, draw["act"], False)
        play = batching.step(env, play, action, draw["step"], progress)
        if not env.on_host:
            fresh = draw.get("fresh") or batching.reset(env, draw["reset"], progress)
            play = batching.restart(_due(env, timestep, draw["time"]), fresh, play)
        return (play, memory), (timestep, action, extras)

    with jax.named_scope("rollout"):
        (play, memory), (rows, action, extras) = rollouts.scan(
            step, (play, actors.memory), draws, length, count, env.on_host
        )
    env_state, timestep = play
    steps = jax.tree.map(lambda x, last: jnp.concatenate([x, last[None]]), rows, timestep)
    episode, ended, episodes = _tally_window(actors.episode, steps)
    trajectory = Trajectory(steps, action, extras, actors.memory, memory, ended, episodes)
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


def _due(env: Env, timestep: TimeStep, time: Array) -> Array:
    """[B]: which environments restart on this step. Padded episodes all wait for the horizon."""
    if (horizon := env.spec.horizon) is None:
        return timestep.last
    return jnp.broadcast_to(time % (horizon + 1) == horizon, timestep.last.shape)


def _tally_window(episode: dict[str, Array], steps: TimeStep) -> tuple[Any, Array, Any]:
    after = jax.tree.map(lambda x: x[1:], steps)
    figures, ended = tally(dict.fromkeys(episode, jnp.float32(0)), ~steps.last[:-1], after)
    carried = dict(episode)
    for name in sorted(episode.keys() - after.stats):  # an environment's own figure is no sum
        figures[name], carried[name] = episode_sums(episode[name], figures[name], ended)
    return carried, ended, figures
