"""A random permutation by integer mixing, which unlike `jax.random.permutation` needs no sort."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning import scans
from jaxrl.tuning.choice import current

_ROUNDS = 4


def permutations(key: Array, count: int, size: int) -> Array:
    """[count, size]: independent permutations of range(size).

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
