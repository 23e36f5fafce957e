"""A chunk: many iterations in one compiled call, with their metrics reduced on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrl.training.loop import advance
from jaxrl.types import Agent, Env, Metrics, TrainState, Trajectory

_NOT_AVERAGED = ("env_steps", "fault")


class Totals(NamedTuple):
    """Sums since the last log point. They pass from chunk to chunk, so where a chunk ends
    changes nothing."""

    sums: Any  # [metrics], in the order of `metric_names`
    weights: Any  # [metrics]
    fault: Any  # the first fault, as an index into FAULTS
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


def metric_names(metrics: Metrics) -> list[str]:
    return sorted(name for name in metrics if name not in _NOT_AVERAGED)


def run_chunk(
    agent: Agent,
    env: Env,
    state: TrainState,
    totals: Totals,
    span: Array,
    axis_name: str | None,
) -> tuple[TrainState, Totals, Trajectory | None]:
    """Runs iterations span[0] to span[1] of span[2]. No length is compiled in.

    The state before a fault is normally found by running the chunk again, which costs nothing
    until one happens. A host environment cannot be run again, so there the chunk stops at the
    fault, and returns the agent's last good state and the offending window.
    """

    def step(carry: tuple[Array, TrainState, Totals, Any]) -> tuple[Any, ...]:
        index, state, totals, _ = carry
        new, metrics, window = advance(agent, env, state, index / span[2], axis_name)
        totals = totals.add(metrics, state.updates)
        if not env.on_host:
            return index + 1, new, totals, None
        kept = optax.tree.where(
            totals.fault > 0, state.replace(actors=None), new.replace(actors=None)
        )
        return index + 1, kept.replace(actors=new.actors), totals, window

    def unfinished(carry: tuple[Array, TrainState, Totals, Any]) -> Array:
        index, _, totals, _ = carry
        return (index < span[1]) & (totals.fault == 0) if env.on_host else index < span[1]

    window = None
    if env.on_host:
        shapes = advance.eval_shape(agent, env, state, span[0] / span[2], None)[2]
        window = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return jax.lax.while_loop(unfinished, step, (span[0], state, totals, window))[1:]
