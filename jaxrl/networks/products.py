"""Matrix products, with a gradient of their own where XLA's is slow on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_SMALL = 2**15  # entries in an operand
_NARROW = 4  # columns, as in a head or a first layer


def product(x: Array, kernel: Array) -> Array:
    """[rows, n] @ [n, m]."""
    rows: Any = x.shape[0]  # symbolic in an export
    if jax.default_backend() != "cpu" or not isinstance(rows, int):
        return jnp.matmul(x, kernel)
    cheap_to_transpose = rows * max(kernel.shape) <= _SMALL or min(kernel.shape) <= _NARROW
    return _transposing_product(x, kernel) if cheap_to_transpose else jnp.matmul(x, kernel)


@jax.custom_jvp
def _transposing_product(x: Array, kernel: Array) -> Array:
    """x @ kernel, whose gradient really transposes the narrower operand.

    XLA gives a product with a transposed operand to a threaded routine, which on small or narrow
    arrays spends longer waking threads than multiplying.
    """
    return x @ kernel


@_transposing_product.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """dx @ kernel + x @ dkernel, arranged for what JAX derives from it in reverse mode."""
    (x, kernel), (dx, dkernel) = primals, tangents
    inputs, outputs = kernel.shape
    if inputs <= outputs:
        from_kernel = jnp.einsum("ir,io->ro", _laid_out(x.T), dkernel)
    else:
        from_kernel = _laid_out(jnp.einsum("oi,ri->or", _laid_out(dkernel.T), x)).T
    if outputs > _NARROW:
        return x @ kernel, dx @ kernel + from_kernel
    # Column by column, the gradient fuses with that of the activation below it.
    from_x = jnp.stack([(dx * column).sum(-1) for column in kernel.T], -1)
    return x @ kernel, from_x + from_kernel


def _laid_out(x: Array) -> Array:
    """Flat, an array has only one layout, so XLA cannot fold a transposition across this."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)
