"""Holds several runs as one tree, whose arrays have a leading axis over runs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.types import PyTree


def select(tree: PyTree, index: Any) -> PyTree:
    """Indexes the leading axis of every array."""
    return jax.tree.map(lambda x: x[index], tree)


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Joins trees of equal structure along a new leading axis, on the host."""

    def join(*leaves: Any) -> np.ndarray:
        array = np.stack(leaves)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(join, *trees)


def over_runs(function: Callable[..., Any], runs: int) -> Callable[..., Any]:
    """Maps `function` over a leading axis of runs.

    A single run is not vmapped, because vmap would make its conditionals compute both branches.
    """
    if runs > 1:
        return jax.vmap(function)
    return lambda *arguments: select(function(*select(arguments, 0)), None)
