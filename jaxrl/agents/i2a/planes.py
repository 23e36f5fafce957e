"""Layers that work on "planes": arrays laid out as [channels, height, width, frames].

I2A runs few channels over many small frames. With the frames last, every slice, maximum and product
runs along a long axis. With the channels last, a CPU's vector registers would stay mostly empty.
The parameters have the same names and shapes as in `jaxrl.networks.layers`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.networks.layers import orthogonal
from jaxrl.tuning.choice import current
from jaxrl.tuning.layers import materialized
from jaxrl.types import PyTree

Rowwise = Callable[[PyTree, PyTree], PyTree]  # parameters, samples [N, ...] -> [N, ...]


class OnPlanes(nn.Module):
    """A module that takes frames [..., H, W, C] and computes on them as planes.

    Any other inputs must have the same leading axes. A subclass's `forward` receives the frames as
    planes and the other inputs as [N, ...], and returns [N, ...].
    """

    def forward(self, *inputs: Any, **named: Any) -> PyTree:
        raise NotImplementedError

    def __call__(self, frames: Array, *others: Array) -> PyTree:
        leading = frames.shape[:-3]
        rows = [jnp.reshape(x, (-1, *jnp.shape(x)[len(leading) :])) for x in (frames, *others)]
        if self.is_initializing() or not current().sliced_convolutions:
            outputs = self._on_rows(rows)
        else:
            module, variables = self.unbind()
            apply = functools.partial(module.apply, method=OnPlanes._on_rows)
            outputs = _merging_vmaps(apply)(variables, rows)
        return jax.tree.map(lambda y: y.reshape(*leading, *y.shape[1:]), outputs)

    @nn.nowrap
    def _on_rows(self, rows: list[Array]) -> PyTree:
        return self.forward(_fenced(rows[0].swapaxes(0, -1)), *rows[1:])


class Dense(nn.Module):
    """An affine layer over the first axis."""

    features: int
    gain: float = math.sqrt(2)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", orthogonal(self.gain), (len(x), self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        y = _product(kernel.astype(self.dtype), x.astype(self.dtype))
        return y + jnp.expand_dims(bias.astype(self.dtype), range(1, y.ndim))


class Conv(nn.Module):
    """A square convolution."""

    features: int
    size: int
    stride: int = 1
    padding: Literal["VALID", "SAME"] = "VALID"
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        window, strides = (self.size,) * 2, (self.stride,) * 2
        kernel = self.param("kernel", orthogonal(math.sqrt(2)), (*window, len(x), self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x, kernel, bias = (each.astype(self.dtype) for each in (x, kernel, bias))
        pads = jax.lax.padtype_to_pads(x.shape[1:3], window, strides, self.padding)
        if current().sliced_convolutions:
            y = _convolve_by_slices(_padded(x, pads), kernel, self.stride)
        else:
            layout = "CHWN", "HWIO", "CHWN"
            y = jax.lax.conv_general_dilated(x, kernel, strides, pads, None, None, layout)
        return y + bias[:, None, None, None]


def _product(kernel: Array, x: Array) -> Array:
    """[n, m], [n, ...] -> [m, ...]."""
    return (_fenced(kernel.T) @ x.reshape(len(x), -1)).reshape(kernel.shape[1], *x.shape[1:])


def _fenced(x: Array) -> Array:
    """Materialises a transpose, as a CPU's fast product takes no transposed left operand."""
    return materialized(x) if current().sliced_convolutions else x


def _padded(x: Array, pads: list[tuple[int, int]]) -> Array:
    """Pads by writing into zeros, because XLA's own padding tests every entry's position."""
    if not any(map(sum, pads)):
        return x
    sides = (side + sum(pad) for side, pad in zip(x.shape[1:3], pads, strict=True))
    zeros = jnp.zeros((len(x), *sides, x.shape[-1]), x.dtype)
    return jax.lax.dynamic_update_slice(zeros, x, (0, pads[0][0], pads[1][0], 0))


def _convolve_by_slices(x: Array, kernel: Array, stride: int) -> Array:
    size, features = len(kernel), kernel.shape[-1]

    def shifted(x: Array, by: int, axis: int) -> Array:
        return jax.lax.slice_in_dim(x, by, x.shape[axis] - size + 1 + by, stride, axis)

    if stride > 1 or size * len(x) <= len(x) + features:
        taps = [shifted(shifted(x, i, 1), j, 2) for i in range(size) for j in range(size)]
        return _product(kernel.reshape(-1, features), jnp.concatenate(taps))
    # Shifting columns before the product and rows after it copies less than shifting both first.
    columns = jnp.concatenate([shifted(x, j, 2) for j in range(size)])
    rows = _product(jnp.moveaxis(kernel, 0, 2).reshape(-1, size * features), columns)
    return functools.reduce(
        jnp.add, (shifted(row, i, 1) for i, row in enumerate(jnp.split(rows, size)))
    )


def _merging_vmaps(function: Rowwise) -> Rowwise:
    """Wraps a function so that a `vmap` with shared parameters merges into its batch axis.

    Acting is vmapped over environments, which would otherwise put their axis in front of the
    planes.
    """
    merging = jax.custom_batching.custom_vmap(function)

    @merging.def_vmap
    def _(size: int, mapped: list[PyTree], weights: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
        if any(jax.tree.leaves(mapped[0])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            outputs = jax.vmap(function, axes)(weights, rows)
        else:
            rows = jax.tree.map(
                lambda x, is_mapped: x if is_mapped else jax.lax.broadcast(x, [size]),
                rows,
                mapped[1],
            )
            outputs = merging(weights, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows))
            outputs = jax.tree.map(lambda y: y.reshape(size, -1, *y.shape[1:]), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    # A custom vmap has no reverse mode.
    differentiable = jax.custom_jvp(lambda weights, rows: merging(weights, rows))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return jax.jit(differentiable)  # a bare custom_jvp refuses vmapped NumPy constants
