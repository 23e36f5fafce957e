"""Evaluation: each of N environments plays exactly one episode, so short ones are not favoured."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.settings import Setting
from jaxrl.training import batching, keys
from jaxrl.training.checks import check_kinds
from jaxrl.training.keys import Use
from jaxrl.training.rollout import act, empty_memories, noise, tally
from jaxrl.tuning.memory import device_memory, size_in_bytes
from jaxrl.types import Agent, AgentState, Env, PyTree, TimeStep, TrainState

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
    """Plays fresh episodes, and changes nothing in `state`.

    It can be jitted and vmapped, unless the environment runs on the host.

    Args:
        greedy: Take the most likely action instead of sampling.
        max_length: An episode that has not ended after this many steps counts as it stands.

    Returns:
        "return", "length" and the environment's own figures, such as "success", each [episodes].
    """
    episodes = EPISODES.parse(episodes)
    check_playable(agent, state.agent, env, episodes)
    if env.on_host:
        # A loop in Python keeps the pool out of compiled code: nothing compiles again for the
        # next evaluation's pool, and no cache keeps this one alive.
        games = begin(agent, env, key, episodes, None)
        agent, weights = jax.device_put((agent, state.agent.replace(per_env=None)))
        for _ in range(max_length):
            games = proceed(agent, weights, env, games, key, greedy)[0]
            if np.asarray(games.over).all():
                break
        return games.figures
    kept = batching.persistent(state.actors.env_state)
    return _play(agent, state.agent, env, kept, key, episodes, greedy, max_length).figures


def outcome(agent: Agent, state: TrainState, env: Env, key: Array) -> str | None:
    """`env.describe` at the end of one greedy episode. None is played if it has nothing to say."""

    def described(states: PyTree) -> str | None:
        return env.describe(jax.tree.map(lambda x: x[0], jax.device_get(states)))

    if env.on_host or described(state.actors.env_state) is None:
        return None
    kept = batching.persistent(state.actors.env_state)
    return described(_play(agent, state.agent, env, kept, key, 1, True, MAX_LENGTH).play[0])


def check_playable(agent: Agent, state: AgentState, env: Env, episodes: int) -> None:
    """Raises `BadInput` unless the agent can play this many episodes of `env` at once."""
    check_kinds(agent, env)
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
    (_, before), memory, figures, over, time = games
    action, memory, extras, step_keys = _decide(
        agent, state, env, memory, before, key, time, greedy
    )
    play = batching.step(env, games.play, action, step_keys, 1.0)
    return Games(play, memory, *_count(figures, over, time, before, play[1])), action, extras


@functools.partial(jax.jit, static_argnums=7)
def _decide(
    agent: Agent,
    state: AgentState,
    env: Env,
    memory: PyTree,
    timestep: TimeStep,
    key: Array,
    time: Array,
    greedy: bool,
) -> tuple[Array, PyTree, PyTree, Array]:
    key = jax.random.fold_in(keys.branch(keys.from_user(key), Use.STEP), time)
    indices = jnp.arange(len(timestep.last))
    drawn = noise(agent, env, keys.per_env(key, Use.ACT, indices))
    return *act(agent, state, memory, timestep, drawn, greedy), keys.per_env(key, Use.STEP, indices)


@jax.jit
def _count(
    figures: dict[str, Array], over: Array, time: Array, before: TimeStep, after: TimeStep
) -> tuple[dict[str, Array], Array, Array]:
    added, ended = tally(figures, ~before.last, after)
    figures = jax.tree.map(lambda old, new: jnp.where(over, old, new), figures, added)
    return figures, over | ended, time + 1


@functools.partial(jax.jit, static_argnums=(5, 6))
def _play(
    agent: Agent,
    state: AgentState,
    env: Env,
    kept: PyTree,
    key: Array,
    episodes: int,
    greedy: bool,
    limit: int,
) -> Games:
    return jax.lax.while_loop(
        lambda games: ~games.over.all() & (games.time < limit),
        lambda games: proceed(agent, state, env, games, key, greedy)[0],
        begin(agent, env, key, episodes, kept),
    )
