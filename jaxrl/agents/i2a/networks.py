"""The networks of I2A: the rollout policy, the rollout encoder, and the torso that joins them."""

from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.agents.i2a.planes import Conv, OnPlanes
from jaxrl.networks.layers import Dense
from jaxrl.networks.memory import Core, empty_memory

EncoderCell = Literal["lstm", "gru"]
SMALLEST_SIDE = 5  # the smallest frame that the trunk's convolutions fit


class Outlook(NamedTuple):
    """What the agent sees: the real frame, and the rollouts imagined from it."""

    frame: Any  # [..., H, W, 3]
    frames: Any  # [..., depth, rollouts, H, W, 3]
    rewards: Any  # [..., depth, rollouts]; with `event_scale`, [..., depth, rollouts, 1 + events]


class Trunk(OnPlanes):
    """Encodes frames with two convolutions: [..., H, W, 3] -> [..., features]."""

    widths: tuple[int, ...]  # of the two convolutions
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def forward(self, x: Array) -> Array:
        for width, stride in zip(self.widths, (1, 2), strict=True):
            x = nn.relu(Conv(width, 3, stride, dtype=self.dtype)(x))
        return jax.lax.collapse(x.swapaxes(0, -1), 1)


class RolloutPolicy(nn.Module):
    """The policy that acts in imagined rollouts: [..., H, W, 3] -> [..., actions] logits."""

    actions: int
    channels: int
    hidden_sizes: tuple[int, ...]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, frame: Array) -> Array:
        x = Trunk((self.channels,) * 2, self.dtype)(frame)
        x = _dense_layers(x, self.hidden_sizes, self.dtype)
        return Dense(self.actions, 0.01, self.dtype)(x).astype(jnp.float32)


class RolloutEncoder(nn.Module):
    """Encodes each imagined rollout as a recurrent cell's last output, with shared parameters."""

    channels: int
    cell: EncoderCell
    size: int
    backward: bool
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, frames: Array, rewards: Array) -> Array:
        """[N, depth, rollouts, H, W, 3], [N, depth, rollouts, ...] -> [N, rollouts, size]."""
        x = Trunk((self.channels,) * 2, self.dtype)(frames)
        x = jnp.concatenate([x, rewards.reshape(*x.shape[:-1], -1)], -1)
        x = x.swapaxes(0, 1)[:: -1 if self.backward else 1]
        shape = (*x.shape[1:-1], self.size)
        memory = tuple(jnp.broadcast_to(m, shape) for m in empty_memory(self.cell, self.size))
        core = Core(self.cell, self.size, self.dtype)
        return core(memory, x, jnp.zeros(len(x), bool))[1][-1]


class ImaginationTorso(nn.Module):
    """Maps an `Outlook` to [N, features].

    It concatenates the model-free path with the rollouts' encodings, in the order of the actions.
    """

    encoder: RolloutEncoder
    codes: int  # the copy model's rollouts are all alike, so its single one is repeated
    widths: tuple[int, ...]
    hidden_sizes: tuple[int, ...]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, outlook: Outlook) -> Array:
        codes = self.encoder(outlook.frames, outlook.rewards)
        codes = jnp.broadcast_to(codes, (codes.shape[0], self.codes, codes.shape[-1]))
        model_free = Trunk(self.widths, self.dtype)(outlook.frame)
        x = jnp.concatenate([model_free, jax.lax.collapse(codes, 1)], -1)
        return _dense_layers(x, self.hidden_sizes, self.dtype)


def _dense_layers(x: Array, sizes: tuple[int, ...], dtype: DTypeLike) -> Array:
    for size in sizes:
        x = nn.relu(Dense(size, dtype=dtype)(x))
    return x
