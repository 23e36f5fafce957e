"""I2A's environment model: from a frame and an action to the next frame and its events."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.agents.i2a.planes import Conv, Dense, OnPlanes


class Block(nn.Module):
    """A block of pool-and-inject, then a wide and a narrow branch. It adds `channels` planes."""

    channels: int
    wide_kernel: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def conv(x: Array, size: int) -> Array:
            return nn.relu(Conv(len(x), size, padding="SAME", dtype=self.dtype)(x))

        quarter, half = self.channels // 4, self.channels // 2
        pooled = x.max((1, 2), keepdims=True)
        wide = conv(_per_cell([x, pooled], quarter, self.dtype), self.wide_kernel)
        narrow = conv(_per_cell([x, pooled], half, self.dtype), 3)
        joined = _per_cell([wide, narrow], self.channels, self.dtype)
        return jnp.concatenate([joined, x])


class EnvironmentModel(OnPlanes):
    """Predicts the next frame's cells and the events from a frame and an action.

    It maps [..., H, W, 3] and [...] to the logits [..., H, W, classes] and [..., events].
    """

    actions: int
    classes: int
    events: int
    channels: int = 64
    blocks: int = 2
    wide_kernel: int = 10
    head_size: int = 256
    pools_events: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def forward(self, frame: Array, action: Array) -> tuple[Array, Array]:
        """Every layer keeps the size of the grid."""
        chosen = jax.nn.one_hot(action, self.actions, axis=0)[:, None, None]
        x = _per_cell([frame, chosen], self.channels, self.dtype)
        for _ in range(self.blocks):
            x = Block(self.channels, self.wide_kernel, self.dtype)(x)
        cells = Dense(self.classes, 1.0, self.dtype)(_per_cell([x], self.head_size, self.dtype))
        for _ in range(2):
            x = _per_cell([x], self.channels, self.dtype)
        x = x.max((1, 2)) if self.pools_events else jax.lax.collapse(jnp.moveaxis(x, 0, 2), 0, 3)
        events = Dense(self.events, 0.1, self.dtype)(x)
        return cells.swapaxes(0, -1).astype(jnp.float32), events.T.astype(jnp.float32)


def _per_cell(parts: list[Array], features: int, dtype: DTypeLike) -> Array:
    """Applies a 1 x 1 convolution and a ReLU to the concatenation of the parts.

    Each part is projected separately, so a part that is the same in every cell is never broadcast
    over the grid.
    """
    gain = math.sqrt(2 / len(parts))
    return nn.relu(sum(Dense(features, gain, dtype)(part) for part in parts))
