"""Evaluation: each of N environments plays exactly one episode, so short ones are not favoured."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.settings import Setting
from jaxrl.training import batching, keys
from jaxrl.training.checks import device_memory
from jaxrl.training.keys import Use
from jaxrl.training.rollout import act, empty_memories, noise, size_in_bytes, tally
from jaxrl.types import Agent, AgentState, Env, PyTree, TrainState

EPISODES = Setting("episodes", int, metadata={"low": 1, "high": 1_000_000})
MAX_LENGTH = 100_000


class Games(NamedTuple):
    """N episodes in progress."""

    play: batching.Play
    memory: PyTree
    figures: dict[str, Array]
    over: Array
    time: Array


def evaluate(
    agent: Agent,
    state: TrainState,
    env: Env,
    key: Array,
    episodes: int = 128,
    *,
    greedy: bool = False,
    max_length: int = MAX_LENGTH,
) -> dict[str, Array]:
    """Plays fresh episodes, and changes nothing in `state`. It can be jitted and vmapped.

    Args:
        greedy: Take the most likely action instead of sampling.
        max_length: An episode that has not ended after this many steps counts as it stands.

    Returns:
        "return", "length" and the environment's own figures, such as "success", each [episodes].
    """
    episodes = EPISODES.parse(episodes)
    check_playable(state.agent, env, episodes)
    if env.on_host:
        games = begin(agent, env, key, episodes, None)
        return _finish(agent, state.agent, env, games, key, greedy, max_length)
    kept = batching.persistent(state.actors.env_state)
    return _evaluate(agent, state.agent, env, kept, key, episodes, greedy, max_length)


def check_playable(state: AgentState, env: Env, episodes: int) -> None:
    """Raises `BadInput` unless the agent can play this many episodes of `env` at once."""
    trained, spec = state.spec, env.spec
    shapes = [jax.tree.map(lambda s: s.shape, each.obs) for each in (trained, spec)]
    if shapes[0] != shapes[1] or trained.action != spec.action:
        raise BadInput(
            f"The agent was trained on observations {trained.obs} and actions {trained.action}, "
            f"but this environment has {spec.obs} and {spec.action}."
        )
    if 16 * size_in_bytes(spec.obs) * episodes > device_memory():
        raise BadInput(f"{episodes} episodes at once do not fit in memory. Ask for fewer.")


def begin(agent: Agent, env: Env, key: Array, episodes: int, trained: PyTree) -> Games:
    """Starts the episodes, with the persistent state that `trained` holds."""
    key = jax.random.fold_in(keys.from_user(key), 0)  # not the starts that training had
    starts = keys.per_env(key, Use.START, jnp.arange(episodes))
    env_state, timestep = batching.reset(env, starts, 1.0)
    zeros, over = jnp.zeros(episodes, jnp.float32), jnp.zeros(episodes, bool)
    figures, _ = tally({"return": zeros, "length": zeros}, over, timestep)
    play = batching.share_persistent(env_state, trained), timestep
    return Games(
        play, empty_memories(agent, env, episodes), figures, over, jnp.zeros((), jnp.int32)
    )


def proceed(
    agent: Agent, state: AgentState, env: Env, games: Games, key: Array, greedy: bool
) -> tuple[Games, Array, PyTree]:
    """One step of every episode. Also returns the actions and extras, for a video."""
    key = jax.random.fold_in(keys.branch(keys.from_user(key), Use.STEP), games.time)
    indices, timestep = jnp.arange(len(games.over)), games.play[1]
    drawn = noise(agent, env, keys.per_env(key, Use.ACT, indices))
    action, memory, extras = act(agent, state, games.memory, timestep, drawn, greedy)
    step_keys = keys.per_env(key, Use.STEP, indices)
    play = batching.step(env, games.play, action, step_keys, 1.0)
    figures, ended = tally(games.figures, ~timestep.last, play[1])
    figures = jax.tree.map(lambda old, new: jnp.where(games.over, old, new), games.figures, figures)
    return Games(play, memory, figures, games.over | ended, games.time + 1), action, extras


@functools.partial(jax.jit, static_argnums=5)
def _finish(
    agent: Agent, state: AgentState, env: Env, games: Games, key: Array, greedy: bool, limit: int
) -> dict[str, Array]:
    return jax.lax.while_loop(
        lambda games: ~games.over.all() & (games.time < limit),
        lambda games: proceed(agent, state, env, games, key, greedy)[0],
        games,
    ).figures


@functools.partial(jax.jit, static_argnums=(5, 6))
def _evaluate(
    agent: Agent,
    state: AgentState,
    env: Env,
    kept: PyTree,
    key: Array,
    episodes: int,
    greedy: bool,
    limit: int,
) -> dict[str, Array]:
    return _finish(agent, state, env, begin(agent, env, key, episodes, kept), key, greedy, limit)
