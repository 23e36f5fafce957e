"""Optimised layers: matrix products, convolutions, tanh, and two networks run as one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning.choice import current

_NARROW = 8  # inputs or outputs, as in a first layer or a head
_TINY = 2**19  # multiplications in one step of a rollout
# With more samples, the launches saved are not worth the memory that pairing takes.
_MOST_PAIRED_ROWS = 2**17

# tanh(x) = x P(x^2) / Q(x^2): a minimax fit up to _FLAT, with a relative error of 2e-8.
_P = (1.3419824893e-08, 2.0661264645e-05, 3.4989961996e-03, 1.3383980374e-01, 1.0)
_Q = (7.8047305727e-07, 3.2910385762e-04, 2.5890206839e-02, 4.6717301856e-01, 1.0)
_FLAT = 9.0  # beyond this, tanh rounds to 1


def affine(x: Array, kernel: Array, bias: Array) -> Array:
    """[rows, n] @ [n, m] + [m]."""
    if _sums_products(x, kernel) and current().rollout_envs is None:
        # As an extra row of the kernel, the bias gets its gradient in the same pass over the batch.
        ones = jnp.pad(x, [(0, 0), (0, 1)], constant_values=1)
        return _product(ones, jnp.concatenate([kernel, bias[None]]), summed=True)
    return _product(x, kernel, _sums_products(x, kernel)) + bias


def _sums_products(x: Array, kernel: Array) -> bool:
    """Whether to use multiply-and-sum, which on a GPU fuses with its inputs, unlike a matmul."""
    envs = current().rollout_envs
    is_tiny = envs is not None and envs * len(x) * kernel.size <= _TINY
    suits = is_tiny or min(kernel.shape) <= _NARROW
    return current().summed_products and x.dtype == jnp.float32 and suits


def _product(x: Array, kernel: Array, summed: bool) -> Array:
    if not summed:
        return _transposing_product(x, kernel) if current().transposed_gradients else x @ kernel
    if current().rollout_envs is not None and 0 < len(kernel) <= _NARROW:
        return functools.reduce(jnp.add, (a[:, None] * b for a, b in zip(x.T, kernel, strict=True)))
    return (x[:, :, None] * kernel).sum(1)


@jax.custom_jvp
def _transposing_product(x: Array, kernel: Array) -> Array:
    """Computes x @ kernel, with a gradient that makes a transposed copy of the narrower operand.

    XLA's fast matrix product on a CPU does not accept a transposed left operand, which the gradient
    of a kernel has.
    """
    return x @ kernel


@_transposing_product.defjvp
def _product_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    """dx @ kernel + x @ dkernel, arranged for what JAX derives from it in reverse mode."""
    (x, kernel), (dx, dkernel) = primals, tangents
    if kernel.shape[0] <= kernel.shape[1]:
        from_kernel = jnp.einsum("ir,io->ro", materialized(x.T), dkernel)
    else:
        from_kernel = materialized(jnp.einsum("oi,ri->or", materialized(dkernel.T), x)).T
    return _transposing_product(x, kernel), dx @ kernel + from_kernel


def materialized(x: Array) -> Array:
    """Stops XLA from folding a transposition across this point: a flat array has one layout."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """[N, H, W, C] with a square [size, size, C, features] kernel, and no padding.

    On a CPU the gradient of XLA's own convolution is several times slower inside a scan.
    """
    if current().sliced_convolutions:
        return _convolve_by_slices(x, kernel, stride)
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", None, None, layout)


def _convolve_by_slices(x: Array, kernel: Array, stride: int) -> Array:
    if stride > 1 and len(kernel) % stride == 0:
        # Folding each stride x stride block into channels leaves a smaller, unstrided window.
        x = _fold_blocks(x[..., None], stride)[..., 0]
        kernel, stride = _fold_blocks(kernel[None], stride)[0], 1
    size = len(kernel)
    for axis in (2, 1):
        end = x.shape[axis] - size + 1
        shifts = [jax.lax.slice_in_dim(x, i, end + i, stride, axis) for i in range(size)]
        x = jnp.concatenate(shifts, -1)
    y = _product(x.reshape(-1, x.shape[-1]), kernel.reshape(-1, kernel.shape[-1]), summed=False)
    return y.reshape(*x.shape[:-1], kernel.shape[-1])


def _fold_blocks(x: Array, block: int) -> Array:
    """[N, H, W, C, F] -> [N, H / block, W / block, block * block * C, F]."""
    n, height, width, channels, features = x.shape
    rows, columns = height // block, width // block
    x = x[:, : rows * block, : columns * block]
    x = x.reshape(n, rows, block, columns, block * channels, features).swapaxes(2, 3)
    return x.reshape(n, rows, columns, block * block * channels, features)


def tanh(x: Array) -> Array:
    """`jnp.tanh`. The fast form has two terms fewer than XLA's, and is as exact in float32."""
    return _rational(x) if current().rational_tanh and x.dtype == jnp.float32 else jnp.tanh(x)


@jax.custom_jvp
@jax.jit
def _rational(x: Array) -> Array:
    x = jax.lax.clamp(jnp.float32(-_FLAT), x, jnp.float32(_FLAT))
    return x * _polynomial(_P, x * x) / _polynomial(_Q, x * x)


@_rational.defjvp
def _tanh_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = _rational(*primals)
    return y, tangents[0] * (1 - y * y)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def pairs(rows: int, recurrent: bool) -> bool:
    """Returns whether to run the actor and the critic as one batched network.

    Without memory they stay unpaired in a rollout, which can then skip the critic.
    """
    tuning = current()
    return tuning.pairs and rows <= _MOST_PAIRED_ROWS and (recurrent or tuning.rollout_envs is None)


def paired(function: Callable[[Any], Any], one: Any, other: Any) -> tuple[Any, Any]:
    """`function(one), function(other)` for trees of equal shapes, in half the kernels."""
    both = jax.vmap(function)(jax.tree.map(lambda *two: jnp.stack(two), one, other))
    halves = jax.tree.map(lambda x: list(jnp.unstack(x)), both)
    return tuple(jax.tree.transpose(jax.tree.structure(both), jax.tree.structure([0, 0]), halves))
