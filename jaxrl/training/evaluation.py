"""Evaluation of a trained agent.

Each of N environments runs exactly one episode, so that short episodes are not over-represented.
"""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.settings import Setting
from jaxrl.training import keys
from jaxrl.training.abstract import abstract_env
from jaxrl.training.checks import check_kinds
from jaxrl.training.collectors.host import pool_states
from jaxrl.training.keys import Use
from jaxrl.training.loop import collector_for
from jaxrl.training.rollout import (
    Play,
    act,
    empty_memories,
    empty_sums,
    noise,
    persistent,
    share_persistent,
    tally,
)
from jaxrl.training.stacking import select
from jaxrl.tuning.memory import device_memory, size_in_bytes
from jaxrl.types import Agent, AgentState, Env, PyTree, TimeStep, TrainState, WithLogProb

EPISODES = Setting("episodes", int, metadata={"low": 1, "high": 1_000_000})
MAX_LENGTH = 100_000
# An optional callback that receives the step number and which episodes have ended. It is called
# after each step that is not part of a compiled loop.
onlooker: ContextVar[Callable[[Array, Array], None] | None] = ContextVar("onlooker", default=None)


class Games(NamedTuple):
    """The state of N evaluation episodes in progress."""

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
    greedy: bool | Array = False,
    max_length: int = MAX_LENGTH,
) -> dict[str, Array]:
    """Runs the agent on new episodes and returns their scores. `state` is not changed.

    The function can be jitted and vmapped, unless the environment runs outside JAX, as those of
    Gymnasium and envpool do.

    Args:
        greedy: Whether to take the most likely action instead of sampling one. If this is a traced
            value, one compiled program handles both cases.
        max_length: An episode that has not ended after this many steps is cut off, and counts with
            the return that it has so far.

    Returns:
        A dict of arrays of shape [episodes]: "return", "length" and the environment's own
        statistics, such as "success". In a multi-agent environment, "return" is the mean over the
        agents, and "agent_N_return" is the return of agent N.
    """
    episodes = EPISODES.parse(episodes)
    check_playable(agent, state.agent, env, episodes)
    if isinstance(max_length, int):
        max_length = min(max_length, 2**31 - 1)  # time is counted in int32
    play = functools.partial(_played, agent, state, env, greedy=greedy, limit=max_length)
    rounds = []
    for _, count, own_key in _rounds(agent, env, key, episodes):
        rounds.append((games := play(own_key, count)).figures)
        if count < episodes:
            _retire(games)
    figures = jax.tree.map(lambda *each: jnp.concatenate(each)[:episodes], *rounds)
    if callable(score := env.spec.constants.get("score")):
        figures = figures | {"score": score(figures)}
    if env.on_host and "success" in figures:  # NaN until the environment first reports it
        success = figures.pop("success")
        figures |= {} if jnp.isnan(success).all() else {"success": jnp.nan_to_num(success)}
    return figures


def figure_names(env: Env) -> list[str]:
    """Returns the names of the metrics that `evaluate` returns, without running an episode."""

    def figures() -> dict[str, Array]:
        row = abstract_env(env).reset(jax.random.key(0), 1.0)[1]
        return tally(empty_sums(row), row.last, row)[0]

    return [*jax.eval_shape(figures), *{"score"} & env.spec.constants.keys()]


def outcome(agent: Agent, state: TrainState, env: Env, key: Array) -> str | None:
    """Returns the text of `env.describe` at the end of one greedy episode.

    If the environment has no description, no episode is run and the result is None.
    """

    def describe(states: PyTree) -> str | None:
        return env.describe(jax.tree.map(lambda x: x[0], jax.device_get(states)))

    actors = state.actors
    if env.on_host or actors is None or describe(actors.env_state) is None:
        return None
    return describe(_played(agent, state, env, key, 1, True, MAX_LENGTH).play[0])


def watch(
    agent: Agent, state: TrainState, env: Env, key: Array, greedy: bool
) -> Iterator[tuple[PyTree, PyTree]]:
    """Runs one episode, and yields the arguments of `env.render` for each time step."""
    check_playable(agent, state.agent, env, 1)
    games, extras = begin(agent, env, key, 1, _kept(env, state)), None
    step, weights = _compiled(env, proceed, (5,)), state.agent.replace(per_env=None)
    while True:
        shown = keys.pack((games.play[0], extras))
        yield keys.unpack(jax.tree.map(lambda x: np.asarray(x)[0], shown))
        if games.over[0]:
            return
        games, _, extras = step(agent, weights, env, games, key, greedy)


def transitions(
    agent: Agent, state: TrainState, env: Env, key: Array, episodes: int, greedy: bool, limit: int
) -> Iterator[tuple[np.ndarray, TimeStep, np.ndarray, TimeStep]]:
    """Runs the same episodes as `evaluate`, and yields their transitions one step at a time.

    Each item covers the episodes that took a step. It holds their indices, the time steps before,
    the actions, and the time steps after. An episode that reaches `limit` is marked `last` there.
    """
    check_playable(agent, state.agent, env, episodes)
    step, weights = _compiled(env, proceed, (5,)), state.agent.replace(per_env=None)
    for start, count, own_key in _rounds(agent, env, key, episodes):
        games = _compiled(env, begin, (3,))(agent, env, own_key, count, _kept(env, state))
        numbers, after = start + np.arange(count), jax.device_get(games.play[1])
        for time in range(1, limit + 1):
            before, playing = after, ~np.asarray(games.over) & (numbers < episodes)
            if not playing.any():
                break
            games, action, _ = step(agent, weights, env, games, own_key, greedy)
            action, after = jax.device_get((action, games.play[1]))
            rows = numbers, before, action, after.replace(last=after.last | (time == limit))
            yield select(rows, playing & ~before.last)
        if count < episodes:
            _retire(games)


def check_playable(agent: Agent, state: AgentState, env: Env, episodes: int) -> None:
    """Raises `BadInput` unless the agent can run this many episodes of `env` at once."""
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
    """Starts the episodes, with the persistent environment state given in `trained`."""
    key = jax.random.fold_in(keys.from_user(key), 0)  # avoids the initial states of training
    starts = keys.per_env(key, Use.START, jnp.arange(episodes))
    env_state, timestep = collector_for(env).reset(starts, 1.0)
    over = jnp.zeros(episodes, bool)
    figures, _ = tally(empty_sums(timestep), over, timestep)
    play = share_persistent(env_state, trained), timestep
    return Games(
        play, empty_memories(agent, env, episodes), figures, over, jnp.zeros((), jnp.int32)
    )


def proceed(
    agent: Agent, state: AgentState, env: Env, games: Games, key: Array, greedy: Any
) -> tuple[Games, Array, PyTree]:
    """Takes one step in every episode. Also returns the actions and extras, which a video needs."""
    (_, before), memory, figures, over, time = games
    decide = functools.partial(_decide, agent, state, env, memory, before, key, time)
    if isinstance(greedy, jax.core.Tracer):  # no video is made then, so the extras are dropped
        modes = (lambda mode=mode: (*decide(mode)[:3], ()) for mode in (True, False))
        action, memory, step_keys, extras = jax.lax.cond(greedy, *modes)
    else:
        action, memory, step_keys, extras = decide(greedy)
    play = collector_for(env).step(games.play, action, step_keys, 1.0)
    extras = extras.extras if isinstance(extras, WithLogProb) else extras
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
) -> tuple[Array, PyTree, Array, PyTree]:
    key = jax.random.fold_in(keys.branch(keys.from_user(key), Use.STEP), time)
    indices = jnp.arange(len(timestep.last))
    drawn = noise(agent, env, keys.per_env(key, Use.ACT, indices))
    action, memory, extras = act(agent, state, memory, timestep, drawn, greedy)
    return action, memory, keys.per_env(key, Use.STEP, indices), extras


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
    """Returns the persistent state that training has left in the environments."""
    return [] if env.on_host else persistent(state.actors)


def _played(
    agent: Agent, state: TrainState, env: Env, key: Array, episodes: int, greedy: Any, limit: int
) -> Games:
    static = (5,) if isinstance(greedy, jax.core.Tracer) else (5, 6)
    play, weights = _compiled(env, _play, static), state.agent.replace(per_env=None)
    return play(agent, weights, env, _kept(env, state), key, episodes, greedy, limit)


def _play(
    agent: Agent,
    state: AgentState,
    env: Env,
    kept: PyTree,
    key: Array,
    episodes: int,
    greedy: Any,
    limit: int,
) -> Games:
    def step(games: Games) -> Games:
        games = proceed(agent, state, env, games, key, greedy)[0]
        if (tell := onlooker.get()) and not isinstance(games.time, jax.core.Tracer):
            tell(games.time, games.over)
        return games

    games = begin(agent, env, key, episodes, kept)
    if not env.on_host:
        return jax.lax.while_loop(lambda x: _unfinished(x.over, x.time, limit), step, games)
    while _unfinished(games.over, games.time, limit):
        games = step(games)
    return games


def _compiled(env: Env, function: Callable[..., Any], static: tuple[int, ...]) -> Any:
    """Jits `function`, unless the environment runs outside JAX.

    In that case the function stays in Python, so that nothing is compiled again for the next
    evaluation's pool of environments, and no cache keeps the current pool alive.
    """
    if not env.on_host:
        return jax.jit(function, static_argnums=static)
    return lambda *inputs: function(
        *(x if i in static else jax.device_put(x) for i, x in enumerate(inputs))
    )


def _rounds(agent: Agent, env: Env, key: Array, episodes: int) -> list[tuple[int, int, Array]]:
    """Splits an evaluation into rounds, and returns each round's first episode, size and key.

    A simulator marked `is_scarce` may not have more copies open than training uses. Every other
    environment runs all episodes in one round.
    """
    count = agent.batch_shape(env.spec)[1]
    if episodes <= count or not getattr(env, "is_scarce", False):
        return [(0, episodes, key)]
    starts = enumerate(range(0, episodes, count))
    return [(start, count, jax.random.fold_in(keys.from_user(key), n)) for n, start in starts]


def _retire(games: Games) -> None:
    for state in pool_states(games.play):
        state.retire()
