"""Joins the narrow arrays of a pytree into one table, so that moving them is one kernel."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

PyTree = Any

_NARROW = 16  # entries in a row


class Table(NamedTuple):
    """A pytree of arrays with a common leading axis."""

    narrow: Array | None  # [rows, columns]
    others: list[Array]  # [rows, ...]


def tabulate(tree: PyTree) -> tuple[Table, Callable[[Table], PyTree]]:
    """Returns the table, and a function that restores the tree, even with other leading axes."""
    arrays, structure = jax.tree.flatten(tree)
    narrow = [i for i, x in enumerate(arrays) if _packs(x)]
    columns = [_to_floats(arrays[i]).reshape(len(arrays[i]), -1) for i in narrow]

    def restore(table: Table) -> PyTree:
        found, others = {}, iter(table.others)
        if (joined := table.narrow) is not None:
            parts = jax.lax.split(joined, [c.shape[1] for c in columns], joined.ndim - 1)
            for i, part in zip(narrow, parts, strict=True):
                shape = *joined.shape[:-1], *arrays[i].shape[1:]
                found[i] = _from_floats(part, arrays[i].dtype).reshape(shape)
        leaves = [found[i] if i in found else next(others) for i in range(len(arrays))]
        return jax.tree.unflatten(structure, leaves)

    others = [x for i, x in enumerate(arrays) if i not in narrow]
    return Table(jnp.concatenate(columns, 1) if columns else None, others), restore


def scan_tabulated(
    scan: Callable[..., Any], step: Callable[..., Any], start: PyTree
) -> tuple[PyTree, PyTree]:
    """`scan(step, start)`, where the carry and each output are tables between the steps."""
    table, restore = tabulate(start)
    output_restorers = []

    def tabulated_step(table: Table, row: PyTree) -> tuple[Table, Table]:
        carry, output = step(restore(table), row)
        output, restore_output = tabulate(output)
        output_restorers.append(restore_output)
        return tabulate(carry)[0], output

    table, outputs = scan(tabulated_step, table)
    return restore(table), output_restorers[-1](outputs)


def _packs(x: Array) -> bool:
    return 0 < math.prod(x.shape[1:]) <= _NARROW and x.dtype in (bool, jnp.int32, jnp.float32)


def _to_floats(x: Array) -> Array:
    """An int32 becomes two halves, each exact as a float32."""
    halves = jnp.stack([x >> 16, x & 0xFFFF], -1) if x.dtype == jnp.int32 else x
    return halves.astype(jnp.float32)


def _from_floats(x: Array, dtype: jnp.dtype) -> Array:
    if dtype != jnp.int32:
        return x.astype(dtype)
    return x[..., ::2].astype(dtype) << 16 | x[..., 1::2].astype(dtype)
