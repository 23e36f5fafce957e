"""Runs a chunk (many iterations in one compiled call), and sums its metrics on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl.training.loop import Collected, advance
from jaxrl.types import CARRY, Agent, Counter, Env, Metrics, TrainState, Trajectory

_NOT_AVERAGED = ("env_steps", "fault")


class Totals(NamedTuple):
    """The sums of the metrics since they were last logged.

    The sums carry over from chunk to chunk, so the logs do not depend on where a chunk ends.
    """

    sums: Any  # [metrics], in the order of `metric_names`
    weights: Any  # [metrics]
    fault: Any  # the first non-finite quantity, as an index into FAULTS
    fault_update: Any  # how many updates were complete before it

    @staticmethod
    def empty(runs: int, metrics: int) -> "Totals":
        return Totals(*np.zeros((2, runs, metrics), np.float32), *np.zeros((2, runs), np.int32))

    def add(self, metrics: Metrics, updates: Array) -> "Totals":
        names = metric_names(metrics)
        values = jnp.stack([metrics[name] for name in names]).astype(jnp.float32)
        per_episode = jnp.array([name.startswith("episode_") for name in names])
        weights = jnp.where(per_episode, metrics["episodes"], 1) * ~jnp.isnan(values)
        return Totals(
            self.sums + jnp.where(weights > 0, weights * values, 0),
            self.weights + weights,
            jnp.where(self.fault > 0, self.fault, metrics["fault"]),
            jnp.where(self.fault > 0, self.fault_update, updates),
        )


class Budget(NamedTuple):
    """The number of environment steps that each run's schedules span.

    If `steps` is 0, the schedules follow the iterations instead.
    """

    start: Counter  # the run's step count when the stage began
    steps: Any

    @staticmethod
    def of(starts: Sequence[int], steps: int = 0) -> "Budget":
        high, low = np.divmod(np.array(starts, np.int64), CARRY)
        start: Any = high.astype(np.int32), low.astype(np.int32)
        return Budget(Counter(*start), np.full(len(starts), steps, np.float32))

    def progress(self, count: Counter, of_iterations: ArrayLike) -> Array:
        taken = Counter(count.high - self.start.high, count.low - self.start.low).as_float()
        share = jnp.minimum(taken / jnp.maximum(self.steps, 1), 1)
        return jnp.where(self.steps > 0, share, of_iterations)


def metric_names(metrics: Metrics) -> list[str]:
    return sorted(name for name in metrics if name not in _NOT_AVERAGED)


def run_chunk(
    agent: Agent,
    env: Env,
    state: TrainState,
    totals: Totals,
    budget: Budget,
    span: Array,
    axis_name: str | None,
    collected: Collected | None = None,
) -> tuple[TrainState, Totals, Trajectory | None]:
    """Runs iterations span[0] to span[1] out of a total of span[2].

    The span is traced, so one compiled program serves chunks of any length. For a span of one
    iteration, the caller may pass the rollout that it has already `collected`.
    """
    given = () if collected is None else (collected,)

    def update(index: Array, state: TrainState, totals: Totals) -> tuple[Any, Totals, Trajectory]:
        progress = budget.progress(state.env_steps, index / span[2])
        new, metrics, window = advance(agent, env, state, progress, axis_name, *given)
        return new, totals.add(metrics, state.updates), window

    if env.on_host:
        return _repeat_until_fault(update, state, totals, span)

    # The loop continues past a non-finite value, since a JAX environment can be rerun up to that
    # point.
    def step(carry: tuple[Array, TrainState, Totals]) -> tuple[Array, TrainState, Totals]:
        return carry[0] + 1, *update(*carry)[:2]

    _, state, totals = jax.lax.while_loop(lambda x: x[0] < span[1], step, (span[0], state, totals))
    return state, totals, None


def _repeat_until_fault(
    update: Callable[..., Any], state: TrainState, totals: Any, span: Array
) -> tuple[TrainState, Any, Trajectory]:
    """Stops at the first non-finite value, and returns the last good state and the bad rollout.

    A replay buffer is not rolled back, since that would require a copy of it at every update.
    """

    def step(carry: tuple[Array, TrainState, Any, Trajectory]) -> tuple[Any, ...]:
        index, state, totals, _ = carry
        new, totals, window = update(index, state, totals)
        both = (each.replace(actors=None).with_per_env(None) for each in (state, new))
        kept = optax.tree.where(totals.fault > 0, *both).with_per_env(new.agent.per_env)
        return index + 1, kept.replace(actors=new.actors), totals, window

    def goes_on(carry: tuple[Array, TrainState, Any, Trajectory]) -> Array:
        index, _, totals, _ = carry
        return (index < span[1]) & (totals.fault == 0)

    shapes = jax.eval_shape(update, span[0], state, totals)[2]
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return jax.lax.while_loop(goes_on, step, (span[0], state, totals, blank))[1:]
