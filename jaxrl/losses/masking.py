"""Shape checks and masked statistics, from which every loss is built."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def same_shape(**arrays: ArrayLike | None) -> None:
    """Raises a ValueError that names two of the arrays if their shapes differ."""
    shapes = [(name, jnp.asarray(x).shape) for name, x in arrays.items() if x is not None]
    first, expected = shapes[0]
    for name, shape in shapes[1:]:
        if shape != expected:
            raise ValueError(
                f"{first} has shape {expected} but {name} has shape {shape}. They must be equal."
            )


def wide(x: ArrayLike) -> Array:
    """Casts to float32, unless `x` is wider already."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def selected(x: ArrayLike, mask: ArrayLike | None) -> Array:
    """Widens `x` and zeroes what is masked.

    Losses do this to their inputs, because masking only the result leaves a NaN in the gradient.
    """
    return wide(x) if mask is None else jnp.where(jnp.asarray(mask, bool), wide(x), 0)


def masked_mean(x: ArrayLike, mask: ArrayLike | None = None, axis_name: str | None = None) -> Array:
    """The mean of the selected entries, over all devices of `axis_name`; 0 if there are none."""
    x = selected(x, mask)
    total = x.sum()
    count = jnp.asarray(x.size if mask is None else jnp.asarray(mask, bool).sum(), x.dtype)
    if axis_name is not None:
        total, count = jax.lax.psum((total, count), axis_name)
    return total / jnp.maximum(count, 1)


def masked_moments(
    x: ArrayLike, mask: ArrayLike | None = None, axis_name: str | None = None
) -> tuple[Array, Array]:
    """The mean and population variance of the selected entries."""
    x = selected(x, mask)
    # The second pass removes the first one's rounding error, so a constant batch has no variance.
    mean = masked_mean(x, mask, axis_name)
    mean += masked_mean(x - mean, mask, axis_name)
    return mean, masked_mean((x - mean) ** 2, mask, axis_name)


def standardized(
    x: ArrayLike, mask: ArrayLike | None = None, axis_name: str | None = None
) -> Array:
    """`losses.standardize`, with the statistics taken over all devices of `axis_name`."""
    mean, variance = masked_moments(x, mask, axis_name)
    return selected((selected(x, mask) - mean) * jax.lax.rsqrt(variance + 1e-16), mask)
