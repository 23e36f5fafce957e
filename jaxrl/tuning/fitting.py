"""Optimisations for `fit`: shuffling, summing over devices, and updating flattened parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.tuning import scans
from jaxrl.tuning.choice import current

_ROUNDS = 4


class Elementwise(optax.GradientTransformationExtraArgs):
    """Marks an optimiser that uses neither the names nor the shapes of the parameters."""


def flat_layout(optimizer: Any, weights: Any, steps: int) -> tuple[Callable[[Any], Any], ...]:
    """Returns two functions: one flattens each tree shaped like `weights`, and one restores it.

    On a flat vector, an optimiser step takes only a few kernels, whatever the network. Only an
    `Elementwise` optimiser can use one, and the conversion is worth its cost only over several
    steps.
    """
    arrays, structure = jax.tree.flatten(weights)
    suits = isinstance(optimizer, Elementwise) and len({x.dtype for x in arrays}) == 1
    if not (current().flat_weights and suits and steps > 1 and len(arrays) > 1):
        return lambda tree: tree, lambda tree: tree
    unravel = ravel_pytree(weights)[1]

    def is_like(node: Any) -> bool:
        return jax.tree.structure(node) == structure  # type: ignore[operator]

    def join(tree: Any) -> Any:
        return jax.tree.map(
            lambda x: ravel_pytree(x)[0] if is_like(x) else x, tree, is_leaf=is_like
        )

    return join, lambda tree: jax.tree.map(lambda x: unravel(x) if x.ndim else x, tree)


def sum_over_devices(tree: Any, axis_name: str) -> Any:
    """Does `jax.lax.psum` in one exchange. A CPU's devices would otherwise wait once per array."""
    vector, unravel = ravel_pytree(tree)
    return unravel(jax.lax.psum(vector, axis_name))


def permutations(key: Array, count: int, size: int) -> Array:
    """[count, size]: independent permutations of range(size), by integer mixing and with no sort.

    Each round scrambles the indices below the largest power of two that fits, by steps that are
    each a bijection, and then reflects all indices about a random point, which brings the
    unscrambled ones into reach of the next round.
    """
    bits = size.bit_length() - 1
    scrambled = jnp.uint32(2**bits - 1)
    rounds = _ROUNDS if size == 2**bits else 2 * _ROUNDS

    def mix(x: Array, drawn: tuple[Array, Array, Array]) -> tuple[Array, None]:
        multiplier, offset, pivot = drawn
        mixed = (x * multiplier + offset) & scrambled
        x = jnp.where(x <= scrambled, mixed ^ (mixed >> (bits // 2 + 1)), x)
        return jnp.where(x <= pivot, pivot - x, pivot + size - x), None

    multipliers, offsets, pivots = jax.random.bits(key, (3, rounds, count, 1), jnp.uint32)
    ordered = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    drawn = multipliers | 1, offsets, pivots % size
    shuffled, _ = scans.scan(mix, ordered, drawn, rounds, rounds if current().log_depth else 1)
    return shuffled.astype(jnp.int32)
