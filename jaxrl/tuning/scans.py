"""Optimised loops. On a GPU the host launches each iteration of a scan, so fewer are faster."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxprs_in_params
from jax.typing import ArrayLike

from jaxrl.tuning.choice import current, using
from jaxrl.tuning.tables import scan_tabulated

Step = Callable[[Any, Any], tuple[Any, Any]]

_UNROLLED_EQUATIONS = 4000  # keeps a physics engine's step from being compiled many times over


def scan(step: Step, start: Any, inputs: Any, length: int, unroll: int) -> tuple[Any, Any]:
    """Runs `jax.lax.scan`, unrolled by up to `unroll`, or by less if a step is slow to compile."""
    if unroll > 1 and length > 1:
        step = jax.jit(step)  # so that measuring it and scanning it share one trace
        row = jax.tree.map(lambda x: x[0], inputs)
        size = _equations(step.trace(start, row).jaxpr.jaxpr)
        affordable = range(1, min(unroll, max(1, _UNROLLED_EQUATIONS // (size + 1))) + 1)
        unroll = max(count for count in affordable if length % count == 0)
        if unroll > 1:
            step = functools.partial(_fenced, step)
    return jax.lax.scan(step, start, inputs, length, unroll=True if length == 1 else unroll)


def _fenced(step: Step, carry: Any, row: Any) -> tuple[Any, Any]:
    """Runs a step and then an optimisation barrier.

    Without the barrier XLA fuses across steps, so that each step's kernels are compiled separately
    and repeat work.
    """
    carry, output = step(carry, row)
    return jax.lax.optimization_barrier(carry), output


def rollout(step: Step, start: Any, inputs: Any, length: int, envs: int, heavy: bool) -> Any:
    """Scans over the steps of a rollout. Every carried or output array has a leading axis `envs`.

    A `heavy` step is expensive or waits for the host, so packing would not speed it up.
    """
    tuning = current()

    with jax.named_scope("rollout"), using(tuning.replace(rollout_envs=envs)):
        if heavy:
            return scan(step, start, inputs, length, 1)
        loop = functools.partial(scan, inputs=inputs, length=length, unroll=tuning.rollout_unroll)
        return scan_tabulated(loop, step, start) if tuning.packed_rollouts else loop(step, start)


def running_sums(terms: Array, decay: ArrayLike, cut: Array, reverse: bool = False) -> Array:
    """Solves y[t] = terms[t] + decay * y[t - 1], where `cut[t]` drops the second term.

    With `reverse`, y[t + 1] takes the place of y[t - 1]. Nothing crosses a cut, not even a NaN.
    """
    if current().log_depth:
        return _sum_by_doubling(terms, decay, cut, reverse)

    def step(before: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        term, is_cut = row
        total = (term + jnp.where(is_cut, 0, decay * before)).astype(terms.dtype)
        return total, total

    start = jnp.zeros_like(terms, shape=terms.shape[1:])
    return jax.lax.scan(step, start, (terms, cut), reverse=reverse)[1]


def linear_recurrence(start: Array, decay: Array, terms: Array) -> Array:
    """Solves y[t] = terms[t] + decay[t] * y[t - 1], from y[-1] = `start`."""

    def step(before: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (row[1] + row[0] * before,) * 2

    def combine(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], later[1] + later[0] * earlier[1]

    if not current().log_depth:
        return scan(step, start, (decay, terms), len(terms), 1)[1]
    decays, sums = jax.lax.associative_scan(combine, (decay, terms))
    return sums + decays * start


def episode_sums(
    carried: Array, terms: Array, ends: Array, decay: ArrayLike = 1.0
) -> tuple[Array, Array]:
    """Returns running sums that continue from `carried` and restart after each episode's end.

    It also returns the sums to carry into the next call.
    """
    terms = jnp.concatenate([terms[:1] + decay * carried, terms[1:]])
    sums = running_sums(terms, decay, jnp.roll(ends, 1, axis=0))
    return sums, jnp.where(ends[-1], 0, sums[-1])


def _sum_by_doubling(sums: Array, decay: ArrayLike, cut: Array, reverse: bool) -> Array:
    """Each round doubles the span of every sum (Hillis and Steele 1986).

    `lax.associative_scan` launches as few kernels, but takes several times as long to compile.
    """
    span = 1
    while span < len(sums):
        further = jnp.where(cut, 0, decay * _shifted(sums, span, reverse))
        sums, cut = (sums + further).astype(sums.dtype), cut | _shifted(cut, span, reverse)
        # Fused into one kernel, the rounds would take twice as long to compile with each one.
        sums, cut = jax.lax.optimization_barrier((sums, cut))
        decay, span = decay * decay, 2 * span
    return sums


def _shifted(x: Array, span: int, reverse: bool) -> Array:
    ends = (-span, span, 0) if reverse else (span, -span, 0)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [ends] + [(0, 0, 0)] * (x.ndim - 1))


def _equations(jaxpr: Any) -> int:
    return sum(1 + sum(map(_equations, jaxprs_in_params(each.params))) for each in jaxpr.eqns)
