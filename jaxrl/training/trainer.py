"""`init`, `iterate` and `train`, which express a training run as a pure function of a key."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.callbacks import run_raising_host_errors
from jaxrl.errors import BadInput
from jaxrl.learning.fit import weights_of
from jaxrl.settings import Setting
from jaxrl.training import keys
from jaxrl.training.abstract import abstract_env
from jaxrl.training.checks import check, check_no_schedule, footprint
from jaxrl.training.collectors.overlapped import OverlappedCollector
from jaxrl.training.display import TrainBar, figures_of
from jaxrl.training.keys import Use
from jaxrl.training.loop import FAULTS, acting_weights, advance, collect, collector_for, without_lag
from jaxrl.training.stacking import stack
from jaxrl.tuning.choice import for_program, using
from jaxrl.tuning.compiler import compiler_options
from jaxrl.types import Agent, Counter, Env, Metrics, Stage, TrainState

STEPS = Setting("steps", int, metadata={"low": 1})
_BAR = TrainBar()  # shared by all calls, so that they can share a compiled program


class Diverged(FloatingPointError):
    """Raised by `train` when an observation, reward, loss or gradient is NaN or infinite.

    The attributes `state` and `metrics` hold what `train` would have returned.
    """

    state: TrainState
    metrics: Metrics


def init(agent: Agent, env: Env, key: Array) -> TrainState:
    """Returns the state from which training starts.

    `key` may come from `jax.random.key` or from `jax.random.PRNGKey`.
    """
    check(agent, env)
    like = abstract_env(env)
    footprint(agent, like, initial_state.eval_shape(agent, like, key))
    return with_actors(agent, env, jax.block_until_ready(initial_state(agent, env, key)), key)


def with_actors(agent: Agent, env: Env, state: TrainState, key: Array) -> TrainState:
    """Returns a stored state that is ready for further training.

    An environment that runs outside JAX is not saved, so its episodes start again from `key`.
    """
    return state.replace(actors=collector_for(env).start(agent, key)) if env.on_host else state


def iterate(
    agent: Agent,
    env: Env,
    state: TrainState,
    progress: ArrayLike | None = None,
    axis_name: str | None = None,
    *,
    steps: int | None = None,
) -> tuple[TrainState, Metrics]:
    """Collects one rollout and learns from it. Use this to write your own training loop.

    Pass `progress` or `steps` if the agent anneals a setting or the environment has a curriculum.

    Args:
        state: A state from `init`, `train` or an earlier call of `iterate`.
        progress: The fraction of the run that is complete, from 0 to 1.
        axis_name: The name of the mapped axis over which the environments are split, if any.
        steps: The total number of steps in the run, as an alternative to `progress`. The progress
            is then computed from `state.updates`, as in `train`, and stays at 1 once the total is
            reached. Under `jit`, this argument must be static.

    Returns:
        The new state and a dict of scalar metrics. Besides the agent's diagnostics, the dict has
        "episodes", the number of episodes that ended; "episode_return" and "episode_length", the
        means over those episodes (NaN if none ended); "env_steps", the number of environment steps
        so far, not counting reset steps; and "fault", an index into `jaxrl.training.FAULTS`, which
        is 0 unless a quantity was NaN or infinite.
    """
    if steps is not None and progress is not None:
        raise BadInput("iterate takes progress or steps, but got both. Leave one out.")
    if steps is not None:
        progress = jnp.minimum(state.updates / iterations_for(agent, env, STEPS.parse(steps)), 1)
    elif progress is None:
        check_no_schedule.trace(agent, env, state, axis_name)
        progress = 0.0
    update = _raising_host_errors(env, advance)
    return update(agent, env, state, jnp.asarray(progress, jnp.float32), axis_name)[:2]


def train(
    agent: Agent,
    env: Env,
    key: Array,
    steps: int,
    state: TrainState | None = None,
    *,
    progress_bar: bool = False,
) -> tuple[TrainState, Metrics]:
    """Trains an agent on an environment, as one compiled program.

    Training takes ceil(steps / batch) iterations, where the batch is `num_envs` x `rollout_length`
    steps. The function is pure, so you can jit it, or vmap it over keys and float settings. `steps`
    must be static.

    Args:
        key: A key from `jax.random.key` or `jax.random.PRNGKey`.
        state: A state to continue training from. Schedules start again from the beginning. The same
            `key` as before continues the same random stream, and another key starts a new one.
        progress_bar: Whether to show a progress bar in a terminal or a notebook. The results are
            the same, but the compiled program then calls back into Python. Under `vmap`, the bar
            shows means over the runs.

    Returns:
        The final state, and the metrics of `iterate` with one entry for each iteration. If the
        agent trains in several stages, as I2A does, these come from the last stage.

    Raises:
        Diverged: An observation, reward, loss or gradient was NaN or infinite. No error can be
            raised under `jit` or `vmap`, so check `metrics["fault"]` there.
    """
    steps = STEPS.parse(steps)
    if state is not None:
        check_suits(agent, env, state.replace(actors=None) if env.on_host else state)
        state = state.replace(key=_stream(key))
        return _trained(agent, env, state, steps, progress_bar)
    check(agent, env)
    for index, stage in enumerate(agent.stages(steps)):
        fresh = init(stage.agent, env, stage_key(key, index))
        start = handed_over(stage, state, fresh)
        state, metrics = _trained(stage.agent, env, start, stage.steps, progress_bar)
    assert state is not None
    return state, metrics


def iterations_for(agent: Agent, env: Env, steps: int) -> int:
    """Returns the number of iterations that it takes to collect `steps` steps."""
    length, count = agent.batch_shape(env.spec)
    iterations = -(-steps // (length * count))
    if iterations >= 2**31:
        raise BadInput(f"{steps} steps are over 2^31 updates. Use fewer steps or a larger batch.")
    return iterations


def overlaps(agent: Agent, env: Env) -> bool:
    """Returns whether rollouts are collected while the agent learns.

    Only environments that run outside JAX gain from this. With a JAX environment, collecting and
    learning would compete for the same device.
    """
    return agent.acts_with_lag and env.on_host


def step_size(agent: Agent, env: Env) -> tuple[int, int]:
    """Returns the approximate numbers of parameters and of samples in one optimiser step."""
    state = initial_state.eval_shape(agent, env, np.zeros(2, np.uint32))
    rows = math.prod(agent.batch_shape(env.spec)) * (env.spec.agents or 1)
    weights = sum(x.size for x in weights_of(state.agent.shared))
    return weights, rows // count_of(agent, "minibatches")


def count_of(agent: Agent, name: str) -> int:
    """Returns an integer setting such as "epochs", or 1 if the agent has no such setting."""
    count = getattr(agent, name, 1)
    return count if isinstance(count, int) and count > 0 else 1


def stage_key(key: Array, index: int) -> Array:
    return jax.random.fold_in(key, index) if index else key


def handed_over(stage: Stage, previous: TrainState | None, fresh: TrainState) -> TrainState:
    """Returns the state that a stage starts from. The counts of steps and updates carry over."""
    if previous is None:
        return fresh
    agent = fresh.agent if stage.hand_over is None else stage.hand_over(previous.agent, fresh.agent)
    counts = {"updates": previous.updates, "env_steps": previous.env_steps}
    return without_lag(fresh.replace(agent=agent, **counts))


@jax.jit
def initial_state(agent: Agent, env: Env, key: Array) -> TrainState:
    """Does the work of `init` without its checks, and returns the state in its saved form."""
    agent_state = agent.init(env.spec, keys.branch(keys.from_user(key), Use.WEIGHTS))
    actors = None if env.on_host else collector_for(env).start(agent, key)
    zero = jnp.zeros((), jnp.int32)
    acting = acting_weights(agent_state) if agent.acts_with_lag else None
    return TrainState(agent_state, actors, _stream(key), zero, Counter(zero, zero), acting)  # type: ignore[arg-type]


def _stream(key: Array) -> Array:
    return jax.random.key_data(keys.branch(keys.from_user(key), Use.UPDATES))


def _trained(
    agent: Agent, env: Env, state: TrainState, steps: int, bar: bool
) -> tuple[TrainState, Metrics]:
    iterations = iterations_for(agent, env, steps)
    state, metrics = _program(agent, env, state)(agent, env, state, iterations, bool(bar))
    if isinstance(metrics["fault"], jax.core.Tracer):
        return state, metrics
    faults = np.asarray(jax.block_until_ready(metrics["fault"]))
    if faults.any():
        first = np.flatnonzero(faults)[0]
        error = Diverged(
            f"Training diverged: non-finite {FAULTS[faults[first]]} at update {first + 1} of "
            f"{iterations}. This error's `state` and `metrics` hold the results."
        )
        error.state, error.metrics = state, metrics
        raise error
    return state, metrics


def _program(agent: Agent, env: Env, state: TrainState) -> Callable[..., Any]:
    """Returns the compiled form of `_scan`.

    Only the outermost jit may set compiler options, so none are set inside a user's jit.
    """
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((agent, env, state))):
        return _scan
    if overlaps(agent, env):
        return _scan_ahead
    with using(for_program(math.prod(agent.batch_shape(env.spec)), 1)):
        return functools.partial(
            run_raising_host_errors, _compiled_scan(tuple(compiler_options().items()))
        )


def _raising_host_errors(env: Env, program: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(run_raising_host_errors, program) if env.on_host else program


@functools.cache
def _compiled_scan(options: tuple[Any, ...]) -> Callable[..., tuple[TrainState, Metrics]]:
    return jax.jit(_scan, static_argnums=(3, 4), compiler_options=dict(options))


def _scan(
    agent: Agent, env: Env, state: TrainState, iterations: int, bar: bool
) -> tuple[TrainState, Metrics]:
    def step(state: TrainState, index: Array) -> tuple[TrainState, Metrics]:
        progress = jnp.asarray(index / iterations, jnp.float32)
        state, metrics, _ = advance(agent, env, state, progress, None)
        if bar:
            _BAR.report(index, iterations, metrics)
        return state, metrics

    return jax.lax.scan(step, state, jnp.arange(iterations))


def _scan_ahead(
    agent: Agent, env: Env, state: TrainState, iterations: int, bar: bool
) -> tuple[TrainState, Metrics]:
    def learn(state: TrainState, collected: Any, progress: Array) -> tuple[TrainState, Metrics]:
        return advance(agent, env, state, progress, None, collected)[:2]

    def progress(index: int, _: Any) -> tuple[Any]:
        return (np.float32(index) / np.float32(iterations),)

    with using(for_program(math.prod(agent.batch_shape(env.spec)), 1)):
        acts = functools.partial(collect, agent, env, progress=0.0)
        ahead, rows = (
            OverlappedCollector(acts, learn, state, progress(0, None), compiler_options()),
            [],
        )
    with contextlib.closing(ahead.run(state, progress, iterations, goes_on=False)) as results:
        for state, metrics in results:  # noqa: B007
            rows.append(jax.device_get(metrics))
            if bar:
                _BAR.show(len(rows) - 1, iterations, figures_of(metrics))
    return state, jax.device_put(stack(rows))


def check_suits(agent: Agent, env: Env, state: TrainState) -> None:
    """Raises `BadInput` unless `state` has the structure and shapes of this agent's saved state."""
    check(agent, env)
    expected = jax.eval_shape(initial_state, agent, env, jax.random.key(0))
    if _layout(state) != _layout(expected):
        raise BadInput(
            "This state does not suit these settings. To continue from it, keep the "
            "environment's spaces, the networks, the optimiser and num_envs as they were."
        )


def _layout(state: TrainState) -> tuple[object, list[tuple[int, ...]]]:
    return jax.tree.structure(state), [x.shape for x in jax.tree.leaves(state)]
