"""Shape checks and masked statistics, from which every loss is built."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Axes = int | tuple[int, ...] | None


def same_shape(**arrays: ArrayLike | None) -> None:
    """Raises a ValueError that names two of the arrays if their shapes differ."""
    shapes = [(name, jnp.asarray(x).shape) for name, x in arrays.items() if x is not None]
    first, expected = shapes[0]
    for name, shape in shapes[1:]:
        if shape != expected:
            raise ValueError(
                f"{first} has shape {expected} but {name} has shape {shape}. They must be equal."
            )


def known(x: ArrayLike) -> np.ndarray:
    """Returns the values for an input check. A traced array has no values yet, and gives NaN."""
    return np.array(np.nan) if isinstance(x, jax.core.Tracer) else np.asarray(x, float)


def at_least_float32(x: ArrayLike) -> Array:
    """Casts to float32, unless `x` is wider already."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def selected(x: ArrayLike, mask: ArrayLike | None) -> Array:
    """Casts `x` to at least float32, and zeroes the entries whose weight is 0.

    Losses apply this to their inputs, because masking only the result leaves a NaN in the gradient.
    """
    return (
        at_least_float32(x)
        if mask is None
        else jnp.where(jnp.asarray(mask, bool), at_least_float32(x), 0)
    )


def weights(mask: ArrayLike) -> Array:
    """Returns a boolean mask unchanged, and any other mask as floats with no gradient."""
    mask = jnp.asarray(mask)
    if mask.dtype == bool:
        return mask
    if (known(mask) < 0).any():
        raise ValueError(
            "A mask or flag is negative. Give booleans, or weights of 0 and up; "
            "for an additive mask of 0 and -inf, give `mask == 0`."
        )
    return jax.lax.stop_gradient(jnp.where(mask < 0, jnp.nan, at_least_float32(mask)))


def weighted(x: Array, mask: ArrayLike | None) -> Array:
    """Multiplies the result of `selected` by the mask's weights, unless the mask is boolean."""
    if mask is None:
        return x
    factors = weights(mask)
    return x if factors.dtype == bool else factors * x


def masked_mean(
    x: ArrayLike, mask: ArrayLike | None = None, axis_name: str | None = None, *, axis: Axes = None
) -> Array:
    """The weighted mean, which all the losses in this package use.

        m = sum(w x) / sum(w),  and 0 where sum(w) = 0

    Args:
        x: [...]. An entry of weight 0 may hold anything, NaN included.
        mask: [...], w: booleans, or weights of 0 and up, held constant.
        axis_name: The name of a mapped axis. If given, the sums also run over its devices.
        axis: The axes to average over. None means all axes.

    Returns:
        m, in the shape of `x` without `axis`.

    >>> x, mask = jnp.array([[1.0, 4.0], [5.0, jnp.nan]]), jnp.array([[1.0, 0.5], [1.0, 0.0]])
    >>> masked_mean(x, mask, axis=-1).tolist()
    [2.0, 5.0]
    """
    same_shape(x=x, mask=mask)
    if isinstance(axis_name, int):
        raise ValueError(f"The third argument names an axis of devices. Write axis={axis_name}.")
    x = weighted(selected(x, mask), mask)
    total = x.sum(axis)
    if mask is None:
        count = jnp.asarray(x.size // max(total.size, 1), x.dtype)
    else:
        count = jnp.asarray(weights(mask).sum(axis), x.dtype)
    if axis_name is not None:
        total, count = jax.lax.psum((total, count), axis_name)
    if mask is None or jnp.asarray(mask).dtype == bool:
        return total / jnp.maximum(count, 1)
    return total / jnp.where(count == 0, 1, count)


def masked_moments(
    x: ArrayLike, mask: ArrayLike | None = None, axis_name: str | None = None, *, axis: Axes = None
) -> tuple[Array, Array]:
    """The weighted mean and population variance. Any `axis` is kept, with size 1."""

    def average(x: Array) -> Array:
        mean = masked_mean(x, mask, axis_name, axis=axis)
        return mean if axis is None else jnp.expand_dims(mean, axis)

    x = selected(x, mask)
    # The second pass removes the first one's rounding error, so a constant batch has no variance.
    mean = average(x)
    mean += average(x - mean)
    return mean, average((x - mean) ** 2)


def standardized(
    x: ArrayLike, mask: ArrayLike | None = None, axis_name: str | None = None, *, axis: Axes = None
) -> Array:
    """`losses.standardize`, with the statistics taken over all devices of `axis_name`."""
    mean, variance = masked_moments(x, mask, axis_name, axis=axis)
    return selected((selected(x, mask) - mean) * jax.lax.rsqrt(variance + 1e-16), mask)
