"""Matrix products, in other forms where XLA's own are slow: for small and for narrow arrays."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning import columns
from jaxrl.tuning.choice import current
from jaxrl.tuning.columns import laid_out, outer_sum

_GPU_NARROW = 8  # inputs or outputs, as in a first layer or a head
_GPU_TINY = 2**19  # multiplications in one step of a rollout
_CPU_NARROW = 4
_CPU_SMALL = 2**15  # entries in an operand


def affine(x: Array, kernel: Array, bias: Array) -> Array:
    """[rows, n] @ [n, m] + [m]."""
    if current().products == "columns":
        return columns.affine(x, kernel, bias)
    if _sums_products(x, kernel) and current().acting is None:
        # As one more row of the kernel, the bias gets its gradient in the same pass over the rows.
        ones = jnp.pad(x, [(0, 0), (0, 1)], constant_values=1)
        return _multiply_and_sum(ones, jnp.concatenate([kernel, bias[None]]))
    return product(x, kernel) + bias


def product(x: Array, kernel: Array) -> Array:
    """[rows, n] @ [n, m]."""
    tuning = current()
    if _sums_products(x, kernel):
        is_short = tuning.acting is not None and len(kernel) <= _GPU_NARROW
        return outer_sum(x.T, kernel) if is_short else _multiply_and_sum(x, kernel)
    if tuning.products != "cpu" or not isinstance(x.shape[0], int):  # symbolic in an export
        return x @ kernel
    # No multiply-and-sum here: on a CPU, jax 0.10.2 compiles it wrongly for some shapes.
    is_cheap = len(x) * max(kernel.shape) <= _CPU_SMALL or min(kernel.shape) <= _CPU_NARROW
    return _transposing_product(x, kernel) if is_cheap else x @ kernel


def _sums_products(x: Array, kernel: Array) -> bool:
    """On a GPU a product is a kernel of its own, where a sum of products fuses with its inputs."""
    tuning = current()
    if tuning.products != "gpu" or x.dtype != jnp.float32:
        return False
    is_tiny = tuning.acting is not None and tuning.acting * len(x) * kernel.size <= _GPU_TINY
    return is_tiny or min(kernel.shape) <= _GPU_NARROW


def _multiply_and_sum(x: Array, kernel: Array) -> Array:
    return (x[:, :, None] * kernel).sum(1)


@jax.custom_jvp
def _transposing_product(x: Array, kernel: Array) -> Array:
    """x @ kernel, whose gradient really transposes the narrower operand.

    XLA gives a product with a transposed operand to a threaded routine, which on small or narrow
    arrays spends longer waking threads than multiplying.
    """
    return outer_sum(x.T, kernel) if 0 < len(kernel) <= _CPU_NARROW else x @ kernel


@_transposing_product.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """dx @ kernel + x @ dkernel, arranged for what JAX derives from it in reverse mode."""
    (x, kernel), (dx, dkernel) = primals, tangents
    inputs, outputs = kernel.shape
    if inputs <= outputs:
        from_kernel = jnp.einsum("ir,io->ro", laid_out(x.T), dkernel)
    else:
        from_kernel = laid_out(jnp.einsum("oi,ri->or", laid_out(dkernel.T), x)).T
    if outputs > _CPU_NARROW:
        return _transposing_product(x, kernel), dx @ kernel + from_kernel
    # Column by column, the gradient fuses with that of the activation below it.
    from_x = jnp.stack([(dx * column).sum(-1) for column in kernel.T], -1)
    return _transposing_product(x, kernel), from_x + from_kernel
