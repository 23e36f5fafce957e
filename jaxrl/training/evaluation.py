"""Evaluation: each of N environments plays exactly one episode, so short ones are not favoured."""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.settings import Setting
from jaxrl.training import keys
from jaxrl.training.checks import check_kinds
from jaxrl.training.collectors import collector_for
from jaxrl.training.keys import Use
from jaxrl.training.persistent import persistent, share_persistent
from jaxrl.training.rollout import Play, act, empty_memories, empty_sums, noise, tally
from jaxrl.tuning.memory import device_memory, size_in_bytes
from jaxrl.types import Agent, AgentState, Env, PyTree, Scored, TimeStep, TrainState

EPISODES = Setting("episodes", int, metadata={"low": 1, "high": 1_000_000})
MAX_LENGTH = 100_000
# Hears the time and which episodes are over, after each step that is not part of a compiled loop.
onlooker: ContextVar[Callable[[Array, Array], None] | None] = ContextVar("onlooker", default=None)


class Games(NamedTuple):
    """N episodes in progress."""

    play: Play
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
        For a team, "return" is the mean over agents, and "agent_N_return" is each one's own.
    """
    episodes = EPISODES.parse(episodes)
    check_playable(agent, state.agent, env, episodes)
    if isinstance(max_length, int):
        max_length = min(max_length, 2**31 - 1)  # time is counted in int32
    play = functools.partial(_played, agent, state, env, greedy=greedy, limit=max_length)
    collector = collector_for(env)
    return collector.reported(collector.in_rounds(agent, play, key, episodes))


def outcome(agent: Agent, state: TrainState, env: Env, key: Array) -> str | None:
    """`env.describe` at the end of one greedy episode. None is played if it has nothing to say."""

    def described(states: PyTree) -> str | None:
        return env.describe(jax.tree.map(lambda x: x[0], jax.device_get(states)))

    actors = collector_for(env).saved(state).actors
    if actors is None or described(actors.env_state) is None:
        return None
    return described(_played(agent, state, env, key, 1, True, MAX_LENGTH).play[0])


def watch(
    agent: Agent, state: TrainState, env: Env, key: Array, greedy: bool
) -> Iterator[tuple[PyTree, PyTree]]:
    """Plays one episode, and yields the arguments of `env.render` for each of its rows."""
    check_playable(agent, state.agent, env, 1)
    games, extras = begin(agent, env, key, 1, _kept(env, state)), None
    step, weights = collector_for(env).jit(proceed, (5,)), state.agent.replace(per_env=None)
    while True:
        shown = keys.pack((games.play[0], extras))
        yield keys.unpack(jax.tree.map(lambda x: np.asarray(x)[0], shown))
        if games.over[0]:
            return
        games, _, extras = step(agent, weights, env, games, key, greedy)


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
    env_state, timestep = collector_for(env).reset(starts, 1.0)
    over = jnp.zeros(episodes, bool)
    figures, _ = tally(empty_sums(timestep), over, timestep)
    play = share_persistent(env_state, trained), timestep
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
    play = collector_for(env).step(games.play, action, step_keys, 1.0)
    extras = extras.extras if isinstance(extras, Scored) else extras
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


@jax.jit
def _unfinished(over: Array, time: Array, limit: int) -> Array:
    return ~over.all() & (time < limit)


def _kept(env: Env, state: TrainState) -> PyTree:
    """The persistent state that training has left in the environments."""
    return persistent(collector_for(env).saved(state).actors)


def _played(
    agent: Agent, state: TrainState, env: Env, key: Array, episodes: int, greedy: bool, limit: int
) -> Games:
    play, weights = collector_for(env).jit(_play, (5, 6)), state.agent.replace(per_env=None)
    return play(agent, weights, env, _kept(env, state), key, episodes, greedy, limit)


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
    def step(games: Games) -> Games:
        games = proceed(agent, state, env, games, key, greedy)[0]
        if (tell := onlooker.get()) and not isinstance(games.time, jax.core.Tracer):
            tell(games.time, games.over)
        return games

    start = begin(agent, env, key, episodes, kept)
    return collector_for(env).loop(lambda x: _unfinished(x.over, x.time, limit), step, start)
