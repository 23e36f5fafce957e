"""Convolutions. On a CPU the gradient of XLA's own is several times slower inside a scan. On a GPU
each is launched by itself, where a product joins a CUDA graph."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning.choice import current
from jaxrl.tuning.products import product


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """[N, H, W, C] with a square [size, size, C, features] kernel, and no padding."""
    tuning = current()
    if tuning.sliced_convolutions or 0 < (tuning.acting or 0) <= tuning.sliced_envs:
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
    y = product(x.reshape(-1, x.shape[-1]), kernel.reshape(-1, kernel.shape[-1]))
    return y.reshape(*x.shape[:-1], kernel.shape[-1])


def _fold_blocks(x: Array, block: int) -> Array:
    """[N, H, W, C, F] -> [N, H / block, W / block, block * block * C, F]."""
    n, height, width, channels, features = x.shape
    rows, columns = height // block, width // block
    x = x[:, : rows * block, : columns * block]
    x = x.reshape(n, rows, block, columns, block * channels, features).swapaxes(2, 3)
    return x.reshape(n, rows, columns, block * block * channels, features)
