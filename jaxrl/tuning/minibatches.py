"""How a minibatch is gathered, and how it is taken in pieces and over devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.tuning.choice import current
from jaxrl.tuning.tables import tabulate


def gatherer(batch: Any, axis: int) -> Callable[[Array], Any]:
    """A function from indices along `axis` to those rows, in as few gathers as possible."""
    packs = axis == 0 and current().packed_rows
    table, restore = tabulate(batch) if packs else (batch, lambda taken: taken)

    def take(x: Array, rows: Array) -> Array:
        index = (slice(None),) * axis + (rows,)
        return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return lambda rows: restore(jax.tree.map(lambda x: take(x, rows), table))


def weighted_mean(
    measure: Callable[[Any], Any],
    gather: Callable[[Any], Any],
    rows: Array | None,
    valid: Callable[[Any], Array] | None,
    axis_name: str | None,
    whole: bool,
) -> Any:
    """`measure(gather(rows))`, averaged over the devices, which exchange one vector.

    Given `valid`, each device and each piece weighs as much as it has valid rows.
    """

    def weighted(rows: Array | None) -> tuple[Any, Array]:
        minibatch = gather(rows)
        count = jnp.float32(1) if valid is None else valid(minibatch).sum(dtype=jnp.float32)
        return jax.tree.map(lambda x: count * x, measure(minibatch)), count

    pieces = None if whole or valid is None or rows is None else _pieces(rows)
    if pieces is not None:
        weighted = jax.jit(weighted)
        zeros = optax.tree.zeros_like(weighted.eval_shape(pieces[0]))
        sums = jax.lax.scan(lambda s, x: (optax.tree.add(s, weighted(x)), None), zeros, pieces)[0]
    elif axis_name is not None:
        sums = weighted(rows)
    else:
        return measure(gather(rows))
    if axis_name is not None:
        vector, unravel = ravel_pytree(sums)
        sums = unravel(jax.lax.psum(vector, axis_name))
    totals, count = sums
    return jax.tree.map(lambda x: x / jnp.maximum(count, 1), totals)


def _pieces(rows: Array) -> Array | None:
    """[pieces, rows in each], if there are too many rows for one piece and they divide well."""
    most = current().piece_rows
    if most is None or len(rows) <= most:
        return None
    sizes = [size for size in range(most // 2, most + 1) if len(rows) % size == 0]
    return rows.reshape(-1, sizes[-1]) if sizes else None
