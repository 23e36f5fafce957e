"""Dense and convolutional layers with float32 parameters, which compute in `dtype`."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.tuning import layers as fast

__all__ = ["Dense"]

Activation = Literal["tanh", "relu", "elu"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": fast.tanh,
    "relu": nn.relu,
    "elu": nn.elu,
}


def orthogonal(gain: float = 1.0) -> Callable[..., Array]:
    """Returns flax's orthogonal initialiser, made to draw one matrix at a time under `vmap`.

    On a CPU, a batched QR decomposition waits for the thread pool that it runs in, so two at once
    can deadlock.
    """
    return functools.partial(_orthogonal, gain)


# flax traces an initialiser whenever a layer is applied, to check shapes. `jit` caches that trace.
@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _orthogonal(
    gain: float, key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32
) -> Array:
    draw = nn.initializers.orthogonal(gain)
    return jax.custom_batching.sequential_vmap(lambda key: draw(key, shape, dtype))(key)


def affine(x: Array, kernel: Array, bias: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """x @ kernel + bias, over any leading axes."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(dtype)
    y = fast.affine(rows, kernel.astype(dtype), bias.astype(dtype))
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
    """A square convolution of [..., height, width, channels]."""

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
        if self.padding != "VALID":  # jax2onnx cannot pad a batch of unknown size, even by 0
            images = jnp.pad(images, [(0, 0), *pads, (0, 0)])
        y = fast.convolve(images, kernel.astype(self.dtype), self.stride) + bias.astype(self.dtype)
        return y.reshape(*x.shape[:-3], *y.shape[1:])
