"""The time axis, and the flags that end episodes along it.

A float flag is the probability that the episode ends, and a result is then the expectation over
those endings. Boolean flags only select between values, which is cheaper.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.losses.masking import weights


def time_axis(axis: int, **named: ArrayLike) -> int:
    """Checks `axis` against the one array given, and returns it as a non-negative index."""
    ((name, x),) = named.items()
    shape = jnp.asarray(x).shape
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{name} has shape {shape}, so time cannot be its axis {axis}.")
    return axis % len(shape)


def time_first(axis: int, *arrays: ArrayLike) -> list[Array]:
    return [jnp.moveaxis(jnp.asarray(x), axis, 0) for x in arrays]


def chance(flag: ArrayLike) -> Array:
    """Returns a flag as booleans or, if it holds floats, as probabilities with no gradient."""
    flag = jnp.asarray(flag)
    if jnp.issubdtype(flag.dtype, jnp.floating):
        return jnp.minimum(weights(flag), 1)
    return jnp.asarray(flag, bool)


def either(one: ArrayLike, other: ArrayLike) -> Array:
    """The probability that at least one of two independent flags is set."""
    a, b = chance(one), chance(other)
    return a | b if a.dtype == b.dtype == bool else 1 - (1 - a) * (1 - b)


def blend(flag: ArrayLike, ended: ArrayLike, going: ArrayLike) -> Array:
    """The expectation of `where(flag, ended, going)`. A side of probability 0 may hold NaN."""
    p = chance(flag)
    if p.dtype == bool:
        return jnp.where(p, ended, going)
    return jnp.where(p == 0, 0, p * ended) + jnp.where(p == 1, 0, (1 - p) * going)
