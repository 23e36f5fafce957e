"""I2A's environment model: from a frame and an action to the next frame and its events."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.networks.layers import Conv, Dense


class Block(nn.Module):
    """Pool-and-inject, then a wide and a narrow branch. It adds `channels` to its input's."""

    channels: int
    wide_kernel: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def conv(x: Array, features: int, size: int) -> Array:
            return nn.relu(Conv(features, size, padding="SAME", dtype=self.dtype)(x))

        pooled = jnp.broadcast_to(x.max((-3, -2), keepdims=True), x.shape)
        injected = jnp.concatenate([x, pooled], -1)
        quarter, half = self.channels // 4, self.channels // 2
        wide = conv(conv(injected, quarter, 1), quarter, self.wide_kernel)
        narrow = conv(conv(injected, half, 1), half, 3)
        joined = conv(jnp.concatenate([wide, narrow], -1), self.channels, 1)
        return jnp.concatenate([joined, x], -1)


class EnvironmentModel(nn.Module):
    """Every layer keeps the size of the grid."""

    actions: int
    classes: int
    events: int
    channels: int = 64
    blocks: int = 2
    wide_kernel: int = 10
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, frame: Array, action: Array) -> tuple[Array, Array]:
        """[..., H, W, 3], [...] -> logits [..., H, W, classes] and [..., events]."""

        def per_cell(x: Array, features: int) -> Array:
            return nn.relu(Dense(features, dtype=self.dtype)(x))

        chosen = jax.nn.one_hot(action, self.actions, dtype=frame.dtype)[..., None, None, :]
        planes = jnp.broadcast_to(chosen, (*frame.shape[:-1], self.actions))
        x = per_cell(jnp.concatenate([frame, planes], -1), self.channels)
        for _ in range(self.blocks):
            x = Block(self.channels, self.wide_kernel, self.dtype)(x)
        cells = Dense(self.classes, 1.0, self.dtype)(per_cell(x, 4 * self.channels))
        x = per_cell(per_cell(x, self.channels), self.channels)
        events = Dense(self.events, 0.1, self.dtype)(jax.lax.collapse(x, -3))
        return cells.astype(jnp.float32), events.astype(jnp.float32)
