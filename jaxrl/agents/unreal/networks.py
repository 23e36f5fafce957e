"""The language-grounded agent's network: vision, language, mixing, a core, and its heads."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.agents.unreal.language import Language, Reader
from jaxrl.agents.unreal.senses import VISIONS, controlled_area, mission_of, senses
from jaxrl.distributions import Perturbable
from jaxrl.networks.heads import PolicyHead, ValueHead
from jaxrl.networks.layers import Conv, Dense
from jaxrl.networks.memory import Core
from jaxrl.types import Spec, TimeStep


class Codes(NamedTuple):
    """The network's encodings of one observation, before any recurrent layer."""

    frame: Array  # [..., height, width, channels]
    vision: Array  # [..., rows, columns, features]; v
    joined: Array  # [..., features]; v, l and the other observations


class Unrolled(NamedTuple):
    """The memory after T time steps, and the network's outputs at each."""

    memory: Any
    codes: Codes
    core: Array  # [T, ..., features]
    policy: Perturbable
    values: Array  # [T, ...]


def _flat(x: Array) -> Array:
    return x.reshape(*x.shape[:-3], -1)


class TransposedConv(nn.Module):
    """A transposed convolution, which maps a side n to (n - 1) * stride + size.

    The stride must divide the size. The layer is computed as an unstrided `Conv` that outputs a
    whole stride x stride block at each position.
    """

    features: int
    size: int
    stride: int
    gain: float = math.sqrt(2)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        reach, stride = self.size // self.stride, self.stride
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(reach - 1, reach - 1)] * 2 + [(0, 0)])
        x = Conv(stride**2 * self.features, reach, gain=self.gain, dtype=self.dtype)(x)
        *leading, rows, columns, _ = x.shape
        blocks = x.reshape(*leading, rows, columns, stride, -1).swapaxes(-3, -2)
        return blocks.reshape(*leading, rows * stride, columns * stride, self.features)


class FrameDecoder(nn.Module):
    """Multiplies v by an affine map of the action's embedding, and mirrors the convolutions."""

    vision: str
    dtype: DTypeLike

    @nn.compact
    def __call__(self, codes: Codes, action: Array) -> Array:
        layers, x = VISIONS[self.vision].layers, codes.vision
        x *= 1 + Dense(math.prod(x.shape[-3:]), 1.0, self.dtype)(action).reshape(x.shape)
        for (features, _, _), (_, size, stride) in zip(layers[-2::-1], layers[:0:-1], strict=True):
            x = nn.relu(TransposedConv(features, size, stride, dtype=self.dtype)(x))
        _, size, stride = layers[0]
        return TransposedConv(codes.frame.shape[-1], size, stride, 0.1, self.dtype)(x)


class CellValues(nn.Module):
    """A deconvolutional duelling head: [..., features] -> Q [..., rows, columns, actions]."""

    actions: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, rows: int, columns: int) -> Array:
        shape = (rows // 2 - 1, columns // 2 - 1, 32)
        x = nn.relu(Dense(math.prod(shape), dtype=self.dtype)(x)).reshape(*x.shape[:-1], *shape)
        x = TransposedConv(1 + self.actions, 4, 2, 0.1, self.dtype)(x).astype(jnp.float32)
        values, advantages = x[..., :1], x[..., 1:]
        return values + advantages - advantages.mean(-1, keepdims=True)


class UnrealNetwork(nn.Module):
    """The network with all its auxiliary heads. A head gets parameters only if `init` calls it."""

    spec: Spec
    vision: str
    word_size: int
    language_size: int
    gate_vision: bool
    mixing_size: int | None
    core_sizes: tuple[int, ...]
    head_size: int
    dtype: DTypeLike
    reader: Reader = "lstm"

    def setup(self) -> None:
        layers, dtype = VISIONS[self.vision].layers, self.dtype
        action: Any = self.spec.action
        self.convs = [Conv(*layer, dtype=dtype) for layer in layers]
        if (mission := mission_of(self.spec.obs)) is not None:
            sizes = max(mission.sizes), self.word_size, self.language_size
            self.language = Language(*sizes, dtype, self.reader)
        self.gate = Dense(layers[-1][0], dtype=dtype)
        if self.mixing_size is not None:
            self.mixing = Dense(self.mixing_size, dtype=dtype)
        self.cores = [Core("lstm", size, dtype) for size in self.core_sizes]
        self.head = Dense(self.head_size, dtype=dtype)
        self.policy, self.value = PolicyHead(action, dtype=dtype), ValueHead(dtype)
        self.frame_head = FrameDecoder(self.vision, dtype)
        self.word_head = Dense(self.word_size, dtype=dtype)
        self.reward_head = Dense(3, 0.1, dtype)
        self.pixel_head = CellValues(action.n, dtype)

    def encode(self, obs: Any) -> Codes:
        """Encodes observations with any leading axes."""
        frame, mission, others = senses(self.spec.obs, obs, self.vision)
        vision = frame
        for conv in self.convs:
            vision = nn.relu(conv(vision))
        if mission is None:
            return Codes(frame, vision, jnp.concatenate([_flat(vision), *others], -1))
        language, seen = self.language(mission), vision
        if self.gate_vision:
            seen *= nn.sigmoid(self.gate(language))[..., None, None, :]
        return Codes(frame, vision, jnp.concatenate([_flat(seen), language, *others], -1))

    def __call__(self, memory: Any, steps: TimeStep) -> Unrolled:
        """Runs the network over [T, ...] time steps."""
        codes = self.encode(steps.obs)
        x = codes.joined if self.mixing_size is None else nn.relu(self.mixing(codes.joined))
        memories = []
        for core, own in zip(self.cores, memory, strict=True):
            own, x = core(own, x, steps.first)
            memories.append(own)
        hidden = nn.relu(self.head(x))
        policy = self.policy(hidden, steps.action_mask)
        return Unrolled(tuple(memories), codes, x, policy, self.value(hidden))

    def predict_frame(self, codes: Codes, action: Array) -> Array:
        """Predicts the next frame, without any border that the convolutions never see.

        The action is embedded by the transpose of the policy's output matrix.
        """
        matrix = self.policy.variables["params"]["logits"]["kernel"]
        return self.frame_head(codes, jax.nn.one_hot(action, matrix.shape[1]) @ matrix.T)

    def predict_word(self, codes: Codes) -> Array:
        """Logits over the vocabulary from v alone, through the transposed word embedding."""
        # Unscaled logits overshoot in the first steps, which would kill all plain ReLUs here.
        hidden = nn.leaky_relu(self.word_head(_flat(codes.vision)), 0.1)
        return self.language.embed.attend(hidden) / math.sqrt(self.word_size)

    def predict_reward(self, codes: Codes) -> Array:
        """Logits [..., 3] from the codes [frames, ...] of consecutive frames."""
        return self.reward_head(jnp.concatenate(list(codes.joined), -1))

    def cell_values(self, unrolled: Unrolled) -> Array:
        """Q for each cell of the `controlled_area`."""
        area, cell = controlled_area(unrolled.codes.frame)
        return self.pixel_head(unrolled.core, area.shape[-3] // cell, area.shape[-2] // cell)
