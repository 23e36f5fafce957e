"""Torsos, which turn a pytree of observations into one feature vector."""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrl.errors import BadInput
from jaxrl.networks.layers import ACTIVATIONS, Activation, Conv, Dense
from jaxrl.spaces import Box, Discrete, MultiDiscrete, Space
from jaxrl.tuning.columns import activate

__all__ = ["Torso"]

TorsoKind = Literal["auto", "mlp", "conv", "a3c", "nature"]

# (features, size, stride) of each layer, and the smallest side that they fit.
_CONVOLUTIONS = {
    "conv": ([(16, 3, 1), (32, 3, 2)], 5),
    "a3c": ([(16, 8, 4), (32, 4, 2)], 20),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 36),
}
_LARGEST_FLAT_SIDE = 10  # MinAtar's grids, on which an MLP scores as well and runs faster


def as_floats(space: Space, x: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """One observation array as network input: integers one-hot, and uint8 scaled to [0, 1]."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(x, space.n, dtype=dtype)
    if isinstance(space, MultiDiscrete):
        parts = [jax.nn.one_hot(x[..., i], n, dtype=dtype) for i, n in enumerate(space.sizes)]
        return jnp.concatenate(parts, -1)
    x = x.astype(dtype) if space.shape else x.astype(dtype)[..., None]
    if space.dtype == np.uint8:
        return x / float(np.clip(space.high.max(), 1, 255))
    return x


def torso_for(space: Space, kind: str) -> str:
    """Resolves the kind of torso for one observation array. Only images are convolved."""
    if not isinstance(space, Box) or len(space.shape) != 3:
        return "mlp"
    side = min(space.shape[:2])
    if kind == "auto":
        if side <= _LARGEST_FLAT_SIDE:
            return "mlp"
        return "nature" if side >= _CONVOLUTIONS["nature"][1] else "conv"
    if kind != "mlp" and side < (smallest := _CONVOLUTIONS[kind][1]):
        raise BadInput(
            f"The {kind} torso needs images of at least {smallest} x {smallest}, channels last, "
            f"but the observation is {space.shape}. Use torso auto."
        )
    return kind


def check_torso(spaces: Any, kind: str) -> None:
    """Raises if convolutions are asked for, but no observation can take them."""
    kinds = {torso_for(space, kind) for space in jax.tree.leaves(spaces)}
    if kind in _CONVOLUTIONS and kind not in kinds:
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

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        """[..., *space.shape] for each array -> [..., features]."""
        features = []
        for space, x in zip(jax.tree.leaves(self.spaces), jax.tree.leaves(obs), strict=True):
            leading = x.shape[: x.ndim - len(space.shape)]
            x = as_floats(space, x, self.dtype)
            if (kind := torso_for(space, self.kind)) != "mlp":
                for channels, size, stride in _CONVOLUTIONS[kind][0]:
                    x = nn.relu(Conv(channels, size, stride, dtype=self.dtype)(x))
            features.append(x.reshape(*leading, math.prod(x.shape[len(leading) :])))
        x = jnp.concatenate(features, -1)
        for size in self.hidden_sizes:
            x = activate(ACTIVATIONS[self.activation], Dense(size, dtype=self.dtype)(x))
        return x


class OwnTorso(nn.Module):
    """Runs a user's module on observations with exactly one batch axis, as floats."""

    spaces: Any
    module: nn.Module

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        spaces, (arrays, structure) = jax.tree.leaves(self.spaces), jax.tree.flatten(obs)
        leading = arrays[0].shape[: arrays[0].ndim - len(spaces[0].shape)]
        rows = [as_floats(s, x.reshape(-1, *s.shape)) for s, x in zip(spaces, arrays, strict=True)]
        return self.module(jax.tree.unflatten(structure, rows)).reshape(*leading, -1)
