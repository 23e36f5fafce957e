"""Takes minibatches out of a batch with as few gathers as possible, since each is a kernel."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.types import PyTree

_NARROW = 16  # entries in a row


def gatherer(batch: PyTree, axis: int) -> Callable[[Array], PyTree]:
    """A function from indices along `axis` to those rows. Narrow arrays share one table."""
    arrays, structure = jax.tree.flatten(batch)
    narrow = [i for i, x in enumerate(arrays) if axis == 0 and _packs(x)]
    columns = [_to_floats(arrays[i]).reshape(len(arrays[i]), -1) for i in narrow]
    table = jnp.concatenate(columns, 1) if columns else None

    def gather(rows: Array) -> PyTree:
        taken = [None if i in narrow else _take(x, rows, axis) for i, x in enumerate(arrays)]
        if table is not None:
            parts = jax.lax.split(_take(table, rows, 0), [c.shape[1] for c in columns], 1)
            for i, part in zip(narrow, parts, strict=True):
                taken[i] = _from_floats(part, arrays[i].dtype).reshape(-1, *arrays[i].shape[1:])
        return jax.tree.unflatten(structure, taken)

    return gather


def _packs(x: Array) -> bool:
    return 0 < math.prod(x.shape[1:]) <= _NARROW and x.dtype in (bool, jnp.int32, jnp.float32)


def _to_floats(x: Array) -> Array:
    """An int32 becomes two halves, each exact as a float32."""
    halves = jnp.stack([x >> 16, x & 0xFFFF], -1) if x.dtype == jnp.int32 else x
    return halves.astype(jnp.float32)


def _from_floats(x: Array, dtype: jnp.dtype) -> Array:
    if dtype != jnp.int32:
        return x.astype(dtype)
    return x[:, ::2].astype(dtype) << 16 | x[:, 1::2].astype(dtype)


def _take(x: Array, rows: Array, axis: int) -> Array:
    index = (slice(None),) * axis + (rows,)
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
