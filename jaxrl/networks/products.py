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


@jax.custom_vjp
def _transposing_product(x: Array, kernel: Array) -> Array:
    """x @ kernel, whose gradient really transposes the narrower operand.

    XLA gives a product with a transposed operand to a threaded routine, which on small or narrow
    arrays spends longer waking threads than multiplying.
    """
    return x @ kernel


def _gradient(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    inputs, outputs = kernel.shape
    if inputs <= outputs:
        dkernel = _transposed(x) @ dy
    else:
        dkernel = jax.lax.optimization_barrier(_transposed(dy) @ x).T
    if outputs > _NARROW:
        return dy @ kernel.T, dkernel
    # Written out, this product fuses with the derivative of the activation below it.
    return jnp.asarray(sum(dy[:, i, None] * kernel[:, i] for i in range(outputs))), dkernel


def _transposed(x: Array) -> Array:
    """Flat, the result has only one layout, so XLA cannot put the copying off."""
    return jax.lax.optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])


_transposing_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _gradient)
