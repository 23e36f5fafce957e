"""Skips work on padding and on repeated inputs.

This is done only on a CPU, because on an accelerator each decision would wait for the host.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning.choice import current

_FEW = 4  # with this many steps or fewer, deciding what to skip costs more than it saves


def pays(steps: int) -> bool:
    """Returns whether skipping is worthwhile in a sequence of this many steps."""
    return current().skips and steps > _FEW


def once_for_each_stretch(function: Callable[[Array], Array], rows: Array) -> Array:
    """Computes `function(rows)`, but only once for each stretch of repeated inputs.

    `function` must map each vector of ids independently, from [T, ..., n] to [T, ..., m]. It is
    called on [..., n], once for each stretch of the length-T sequence that changes most often.
    """
    if rows.ndim < 2 or not pays(len(rows)):
        return function(rows)
    changes = (rows != jnp.concatenate([rows[:1], rows[:-1]])).any(-1, keepdims=True)
    stretch = changes.cumsum(0)

    def step(results: Array, number: Array) -> Array:
        here = stretch == number
        return jnp.where(here, function(jnp.where(here, rows, 0).max(0)), results)

    function = jax.jit(function)  # so that measuring it and calling it share one trace
    row = jax.eval_shape(function, rows[0])
    empty = jnp.zeros((len(rows), *row.shape), row.dtype)
    return fold_first(stretch.max() + 1, step, empty, jnp.arange(len(rows)))


def fold_first(count: Array, step: Callable[[Any, Array], Any], start: Any, rows: Array) -> Any:
    """Folds `step` over the first `count` rows. Further steps must change nothing that is used.

    Unlike a `while_loop`, this has a gradient. The gradient recomputes each step, since the skipped
    steps would otherwise store zeros for it.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def maybe(carry: Any, row: tuple[Array, Array]) -> tuple[Any, None]:
        return jax.lax.cond(row[0], step, lambda carry, _: carry, carry, row[1]), None

    return jax.lax.scan(maybe, start, (jnp.arange(len(rows)) < _largest(count), rows))[0]


@jax.custom_batching.custom_vmap
def _largest(count: Array) -> Array:
    """Returns the maximum over all `vmap` axes, since a batched `cond` would run both branches."""
    return count


@_largest.def_vmap
def _largest_of_batch(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return _largest(count.max(0) if batched[0] else count), False
