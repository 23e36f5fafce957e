"""The parts of an environment's state that survive resets."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.types import Persistent, PyTree


def persistent(tree: PyTree) -> list[Persistent]:
    """The persistent parts of an environment state."""
    return list(filter(_is_persistent, jax.tree.leaves(tree, is_leaf=_is_persistent)))


def with_persistent(tree: PyTree, parts: list[Persistent]) -> PyTree:
    """`tree` with its persistent parts replaced."""
    remaining = iter(parts)
    return jax.tree.map(
        lambda x: next(remaining) if _is_persistent(x) else x, tree, is_leaf=_is_persistent
    )


def share_persistent(state: PyTree, source: PyTree) -> PyTree:
    """Gives all environments of `state` the persistent parts of the first one in `source`."""
    parts = jax.tree.map(
        lambda own, given: jnp.broadcast_to(given[0], own.shape),
        persistent(state),
        persistent(source),
    )
    return with_persistent(state, parts)


def average_persistent(state: PyTree, axis_name: str | None) -> PyTree:
    """Averages the persistent parts over environments and devices."""
    means = jax.tree.map(lambda x: x.mean(0, keepdims=True), persistent(state))
    return share_persistent(state, means if axis_name is None else jax.lax.pmean(means, axis_name))


def _is_persistent(node: Any) -> bool:
    return isinstance(node, Persistent)
