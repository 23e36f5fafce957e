"""Torsos: the encoders that turn a pytree of observations into one feature vector."""

import math
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrl.errors import BadInput
from jaxrl.networks.layers import ACTIVATIONS, Activation, Conv, Dense
from jaxrl.spaces import Box, Discrete, MultiDiscrete, Space

__all__ = ["Torso"]

TorsoKind = Literal["auto", "mlp", "single", "conv", "a3c", "nature"]


class Stack(NamedTuple):
    """A sequence of convolutions, and the smallest image side that it accepts."""

    layers: list[tuple[int, int, int]]  # the features, size and stride of each
    smallest_side: int


CONVOLUTIONS = {
    "dense": Stack([(64, 1, 1)], 1),
    "grid": Stack([(32, 3, 1)], 3),
    "single": Stack([(16, 3, 1)], 3),
    "conv": Stack([(16, 3, 1), (32, 3, 2)], 5),
    "patches": Stack([(32, 4, 4), (32, 2, 2)], 16),
    "a3c": Stack([(16, 8, 4), (32, 4, 2)], 20),
    "nature": Stack([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 36),
}
_LARGEST_FLAT_SIDE = 10  # MinAtar's grids, on which an MLP scores as well and runs faster


def as_floats(space: Space, x: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Converts an observation array to floats: discrete values one-hot, and uint8 to [0, 1]."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(x, space.n, dtype=dtype)
    if isinstance(space, MultiDiscrete) and len(space.shape) > 1:
        return _one_hot_grid(space, x).astype(dtype)
    if isinstance(space, MultiDiscrete):
        parts = [jax.nn.one_hot(x[..., i], n, dtype=dtype) for i, n in enumerate(space.sizes)]
        return jnp.concatenate(parts, -1)
    is_raw = not jnp.issubdtype(x.dtype, jnp.floating)  # floats have been standardised already
    x = x.astype(dtype) if space.shape else x.astype(dtype)[..., None]
    if isinstance(space, Box) and space.dtype == np.uint8 and is_raw:
        return x / float(min(space.high.max(initial=1), 255))
    return x


def as_image(space: Box, x: Array) -> Array:
    """Returns the image as [..., height, width, channels]."""
    return jnp.moveaxis(x, -3, -1) if space.channels_first else x


def _one_hot_grid(space: MultiDiscrete, x: Array) -> Array:
    """One-hot encodes a grid, in one operation if all its cells have the same sizes."""
    sizes, leading = np.reshape(space.sizes, space.shape), x.shape[: x.ndim - len(space.shape)]
    cell = sizes.reshape(-1, space.shape[-1])[0]
    if (sizes != cell).any():
        return as_floats(MultiDiscrete(space.sizes), x.reshape(*leading, -1))
    return as_floats(MultiDiscrete(cell), x).reshape(*leading, space.choices)


def torso_for(space: Space, kind: str) -> str:
    """Resolves the kind of torso for one observation array. Only images are convolved."""
    if not isinstance(space, Box) or len(space.shape) != 3 or 0 in space.shape:
        return "mlp"
    side = min(space.shape[1:] if space.channels_first else space.shape[:2])
    if kind == "auto":
        if side <= _LARGEST_FLAT_SIDE:
            return "mlp"
        return "nature" if side >= CONVOLUTIONS["nature"].smallest_side else "conv"
    if kind != "mlp" and side < (smallest := CONVOLUTIONS[kind].smallest_side):
        raise BadInput(
            f"The {kind} torso needs images of at least {smallest} x {smallest}, "
            f"but the observation is {space.shape}. Use torso auto."
        )
    return kind


def is_small_grid(obs: Any) -> bool:
    """Whether the observation is one array of planes that `auto` flattens, as in MinAtar."""
    return isinstance(obs, Box) and len(obs.shape) == 3 and torso_for(obs, "auto") == "mlp"


def check_torso(spaces: Any, kind: str) -> None:
    """Raises if convolutions are asked for, but no observation can take them."""
    kinds = {torso_for(space, kind) for space in jax.tree.leaves(spaces)}
    if kind in CONVOLUTIONS and kind not in kinds:
        raise BadInput(
            f"The {kind} torso needs a [height, width, channels] observation, but it is {spaces}. "
            "Use torso auto."
        )


class Torso(nn.Module):
    """Convolves the images, flattens the rest, joins them, and applies an MLP."""

    spaces: Any
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    kind: TorsoKind = "auto"
    dtype: DTypeLike = jnp.float32
    layer_norm: bool = False  # before each activation

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        """[..., *space.shape] for each array -> [..., features]."""

        def normalized(x: Array) -> Array:
            return nn.LayerNorm(dtype=self.dtype)(x) if self.layer_norm else x

        features = []
        for space, x in zip(jax.tree.leaves(self.spaces), jax.tree.leaves(obs), strict=True):
            leading = x.shape[: x.ndim - len(space.shape)]
            x = as_floats(space, x, self.dtype)
            if (kind := torso_for(space, self.kind)) != "mlp":
                x = as_image(space, x)
                for channels, size, stride in CONVOLUTIONS[kind].layers:
                    x = nn.relu(normalized(Conv(channels, size, stride, dtype=self.dtype)(x)))
            features.append(x.reshape(*leading, math.prod(x.shape[len(leading) :])))
        x = jnp.concatenate(features, -1)
        for size in self.hidden_sizes:
            x = ACTIVATIONS[self.activation](normalized(Dense(size, dtype=self.dtype)(x)))
        return x
