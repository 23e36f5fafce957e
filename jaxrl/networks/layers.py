"""Dense and convolutional layers with float32 weights, whose products run in `dtype`."""

import math
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.networks.products import product

__all__ = ["Dense"]

Activation = Literal["tanh", "relu", "elu"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": nn.relu,
    "elu": nn.elu,
}


def orthogonal(gain: float = 1.0) -> Callable[..., Array]:
    """flax's orthogonal initialiser, which under `vmap` draws one matrix at a time.

    On a CPU a batched QR waits for the thread pool that it runs in, so two at once can deadlock.
    """

    def initialize(key: Array, *shape_and_dtype: Any) -> Array:
        draw = nn.initializers.orthogonal(gain)
        return jax.custom_batching.sequential_vmap(lambda key: draw(key, *shape_and_dtype))(key)

    return initialize


def affine(x: Array, kernel: Array, bias: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """x @ kernel + bias, over any leading axes."""
    rows = x.reshape(-1, x.shape[-1]).astype(dtype)
    y = product(rows, kernel.astype(dtype)) + bias.astype(dtype)
    return y.reshape(*x.shape[:-1], kernel.shape[-1])


class Dense(nn.Module):
    """An affine layer, initialised orthogonally with the given gain."""

    features: int
    gain: float = math.sqrt(2)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (x.shape[-1], self.features)
        kernel = self.param("kernel", orthogonal(self.gain), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return affine(x, kernel, bias, self.dtype)


class Conv(nn.Module):
    """A square convolution of [..., height, width, channels].

    On a CPU it is slices and one product, because there the gradient of XLA's convolution is
    several times slower inside a scan.
    """

    features: int
    size: int
    stride: int = 1
    padding: Literal["VALID", "SAME"] = "VALID"
    gain: float = math.sqrt(2)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", orthogonal(self.gain), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        images = x.reshape(-1, *x.shape[-3:]).astype(self.dtype)
        window, strides = (self.size,) * 2, (self.stride,) * 2
        pads = jax.lax.padtype_to_pads(images.shape[1:3], window, strides, self.padding)
        y = jax.lax.platform_dependent(
            jnp.pad(images, [(0, 0), *pads, (0, 0)]),
            kernel.astype(self.dtype),
            bias.astype(self.dtype),
            cpu=lambda *arrays: _convolve_by_slices(*arrays, stride=self.stride),
            default=lambda *arrays: _convolve(*arrays, stride=self.stride),
        )
        return y.reshape(*x.shape[:-3], *y.shape[1:])


def _convolve(x: Array, kernel: Array, bias: Array, *, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return (
        jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", None, None, layout) + bias
    )


def _convolve_by_slices(x: Array, kernel: Array, bias: Array, *, stride: int) -> Array:
    if stride > 1 and len(kernel) % stride == 0:
        # Folding each stride x stride block into channels leaves a smaller, unstrided window.
        x = _fold_blocks(x[..., None], stride)[..., 0]
        kernel, stride = _fold_blocks(kernel[None], stride)[0], 1
    size = len(kernel)
    for axis in (2, 1):
        end = x.shape[axis] - size + 1
        shifts = [jax.lax.slice_in_dim(x, i, end + i, stride, axis) for i in range(size)]
        x = jnp.concatenate(shifts, -1)
    return affine(x, kernel.reshape(-1, kernel.shape[-1]), bias, x.dtype)


def _fold_blocks(x: Array, block: int) -> Array:
    """[N, H, W, C, F] -> [N, H / block, W / block, block * block * C, F]."""
    n, height, width, channels, features = x.shape
    rows, columns = height // block, width // block
    x = x[:, : rows * block, : columns * block]
    x = x.reshape(n, rows, block, columns, block * channels, features).swapaxes(2, 3)
    return x.reshape(n, rows, columns, block * block * channels, features)
