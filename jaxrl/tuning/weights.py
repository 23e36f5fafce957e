"""Weights as one flat vector, so that an optimiser step is a few kernels whatever the network.

Only an optimiser that treats all weights alike can take them so. Any other sees the real tree.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jaxrl.tuning.choice import current

# One optimiser for all weights, or a dict with one for each top-level group of weights.
Optimizer: TypeAlias = optax.GradientTransformation | dict[str, optax.GradientTransformation]


class Elementwise(optax.GradientTransformationExtraArgs):
    """Marks an optimiser that reads neither the names nor the shapes of the weights."""

    parts: tuple[Any, ...]

    @staticmethod
    def of(*parts: Any) -> "Elementwise":
        """The chain of parts that are all of that kind."""
        marked = Elementwise(*optax.chain(*parts))
        marked.parts = parts
        return marked


def chain(first: Elementwise, then: Any) -> optax.GradientTransformation:
    """`optax.chain`, which keeps the mark if both have it."""
    if isinstance(then, Elementwise):
        return Elementwise.of(*first.parts, *then.parts)
    return optax.chain(*first.parts, then)


def as_stored(params: Any, optimizer: Optimizer) -> tuple[Any, Callable[[Any], Any]]:
    """The weights as a stored optimiser state mirrors them, and the way back.

    No switch changes this, so a checkpoint does not depend on the tricks that wrote it.
    """
    if isinstance(optimizer, dict):
        groups = {name: as_stored(group, optimizer[name]) for name, group in params.items()}
        weights = {name: group for name, (group, _) in groups.items()}
        return weights, lambda weights: {name: groups[name][1](weights[name]) for name in groups}
    return ravel_pytree(params) if isinstance(optimizer, Elementwise) else (params, lambda x: x)


def as_stepped(params: Any, optimizer: Optimizer) -> tuple[Any, Callable[[Any], Any]]:
    """The weights as the optimiser steps them, and the way back."""
    return as_stored(params, optimizer) if current().flat_weights else (params, lambda x: x)


def arranged_like(state: Any, like: Any) -> Any:
    """An optimiser state with its trees of moments joined or its vectors split, as in `like`."""
    structures: Any = jax.tree.structure(state), jax.tree.structure(like)
    if structures[0].num_nodes > structures[1].num_nodes:
        return jax.tree.map(lambda x, tree: ravel_pytree(tree)[0].reshape(x.shape), like, state)
    return jax.tree.map(split_like, state, like)


def split_like(vector: Any, like: Any) -> Any:
    """Cuts the last axis into arrays with the shapes in `like`. Other axes stay in front."""
    shapes, structure = jax.tree.flatten(like)
    if hasattr(like, "shape"):
        return vector.reshape(like.shape)
    ends = np.cumsum([x.size for x in shapes])
    parts = [vector[..., end - x.size : end] for x, end in zip(shapes, ends, strict=True)]
    pairs = zip(parts, shapes, strict=True)
    arrays = [part.reshape(*vector.shape[:-1], *x.shape).astype(x.dtype) for part, x in pairs]
    return jax.tree.unflatten(structure, arrays)
