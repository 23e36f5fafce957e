"""A small dense network with one column for each row, on a CPU.

XLA's fast routine takes a product whose right operand is transposed, but not its left. With rows,
the gradient of a kernel needs the second kind, and transposing takes longer than multiplying. With
columns, only the kernel is ever transposed. Each function here takes and gives rows all the same:
the transpositions between them cancel.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning.choice import current, using

_NARROW = 4
_WIDEST = 128  # the transposition of a larger kernel leaves the cache


def if_small(widths: tuple[int, ...] | None) -> AbstractContextManager[None]:
    """For a network of nothing but dense layers and activations, of these widths; else None."""
    tuning = current()
    suits = (
        tuning.products == "cpu" and tuning.acting is None and max(widths or [math.inf]) <= _WIDEST
    )
    return using(tuning.replace(products="columns")) if suits else contextlib.nullcontext()


def activate(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, for one that works entry by entry."""
    if current().products != "columns":
        return function(x)
    return function(x.reshape(-1, x.shape[-1]).T).T.reshape(x.shape)


def affine(x: Array, kernel: Array, bias: Array) -> Array:
    return (_product(kernel, x.T) + bias[:, None]).T


def laid_out(x: Array) -> Array:
    """Flat, an array has only one layout, so XLA cannot fold a transposition across this."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def computed_once(x: Array, features: int) -> Array:
    """x, which is a network's input. XLA would compute a narrow one again for each unit of the
    first layer, by fusing it into `outer_sum`, but it does not fuse across a reduction."""
    if current().products not in ("cpu", "columns") or features > _NARROW:
        return x
    return jnp.stack([x, jnp.full_like(x, -jnp.inf)]).max(0)


def outer_sum(left: Array, right: Array) -> Array:
    """`left.T @ right` for a few rows, with no reduction, so that it fuses with what reads it."""
    pairs = zip(jnp.unstack(left), jnp.unstack(right), strict=True)
    return functools.reduce(operator.add, (a[:, None] * b for a, b in pairs))


@jax.custom_jvp
def _product(kernel: Array, x: Array) -> Array:
    """[n, m], [n, rows] -> [m, rows]."""
    return outer_sum(kernel, laid_out(x)) if len(kernel) <= _NARROW else laid_out(kernel.T) @ x


@_product.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Arranged for what JAX derives from it in reverse mode."""
    (kernel, x), (dkernel, dx) = primals, tangents
    if kernel.shape[1] <= _NARROW:  # the gradient then fuses with that of the activation below
        from_x = jnp.stack([(column[:, None] * dx).sum(0) for column in kernel.T])
    else:
        from_x = jnp.einsum("io,ir->or", kernel, dx)
    x_as_read = laid_out(x) if len(kernel) <= _NARROW else x
    return _product(kernel, x), from_x + jnp.einsum("io,ir->or", dkernel, x_as_read)
