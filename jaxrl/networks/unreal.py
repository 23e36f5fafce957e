"""The language-grounded agent's network: vision, language, mixing, a core, and its heads."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.distributions import Distribution
from jaxrl.networks.heads import PolicyHead, ValueHead
from jaxrl.networks.layers import Conv, Dense
from jaxrl.networks.memory import Core
from jaxrl.networks.torsos import as_floats
from jaxrl.spaces import Box, Space
from jaxrl.types import Spec, TimeStep

VisionKind = Literal["auto", "dense", "grid", "patches", "paper"]

# (features, size, stride) of each layer, and the smallest side that they take.
CONVOLUTIONS = {
    "dense": ([(64, 1, 1)], 1),
    "grid": ([(32, 3, 1)], 3),
    "patches": ([(32, 4, 4), (32, 2, 2)], 16),
    "paper": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 84),
}


class Senses(NamedTuple):
    """An observation, sorted by what reads it."""

    frame: Array  # [..., height, width, channels], as floats
    mission: Array | None  # [..., words]
    others: list[Array]  # each [..., features]


class Codes(NamedTuple):
    """What the network makes of one observation, before any recurrence."""

    frame: Array  # [..., height, width, channels]
    vision: Array  # [..., rows, columns, features]; v
    joined: Array  # [..., features]; v, l and the other observations


class Unrolled(NamedTuple):
    """The memory after T rows, and what the network computed at each."""

    memory: Any
    codes: Codes
    core: Array  # [T, ..., features]
    policy: Distribution
    values: Array  # [T, ...]


def mission_of(obs: Any) -> Any:
    """The instruction in an observation, or its space among the spaces; None if there is none."""
    return obs.get("mission") if isinstance(obs, Mapping) else None


def senses(spaces: Any, obs: Any, vision: str) -> Senses:
    """The frame is the first image. Without one, it is a single pixel that holds all the rest."""
    mission = mission_of(obs)
    if mission is not None:
        spaces, obs = ({**tree, "mission": None} for tree in (spaces, obs))
    frame, others = None, []
    for space, x in zip(jax.tree.leaves(spaces), jax.tree.leaves(obs), strict=True):
        if frame is None and _is_image(space):
            frame = as_floats(space, x)
        else:
            others.append(as_floats(space, x).reshape(*x.shape[: x.ndim - len(space.shape)], -1))
    if frame is None:
        frame, others = jnp.concatenate(others, -1)[..., None, None, :], []
    if vision == "paper":
        side = CONVOLUTIONS["paper"][1]
        frame = jax.image.resize(frame, (*frame.shape[:-3], side, side, frame.shape[-1]), "linear")
    return Senses(frame, mission, others)


def frame_side(spaces: Any, vision: str) -> int:
    """The shorter side of the frame."""
    if vision == "paper":
        return CONVOLUTIONS["paper"][1]
    return next((min(s.shape[:2]) for s in jax.tree.leaves(spaces) if _is_image(s)), 1)


def vision_for(spaces: Any, kind: str) -> str:
    """Resolves auto to the largest convolutions that fit."""
    side = frame_side(spaces, kind)
    fitting = [name for name, (_, smallest) in CONVOLUTIONS.items() if smallest <= side]
    return fitting[-1] if kind == "auto" else kind


def controlled_area(frame: Array) -> tuple[Array, int]:
    """The centre of a frame that holds an even number of cells each way, and the cells' side.

    A cell is 4 x 4 pixels, or one square of a small grid.
    """
    cell = 4 if min(frame.shape[-3:-1]) >= CONVOLUTIONS["patches"][1] else 1
    for axis in (-3, -2):
        spare = frame.shape[axis] % (2 * cell)
        frame = jax.lax.slice_in_dim(
            frame, spare // 2, frame.shape[axis] - spare + spare // 2, axis=axis
        )
    return frame, cell


def _is_image(space: Space) -> bool:
    return isinstance(space, Box) and len(space.shape) == 3


def _flat(x: Array) -> Array:
    return x.reshape(*x.shape[:-3], -1)


class TransposedConv(nn.Module):
    """Maps a side n to (n - 1) * stride + size, where stride divides size.

    It is an unstrided `Conv` that gives a whole stride x stride block at each place.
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


class Language(nn.Module):
    """An LSTM over word embeddings. Its code is the state at the last word that is not padding."""

    vocabulary: int
    word_size: int
    size: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.embed = nn.Embed(
            self.vocabulary, self.word_size, embedding_init=nn.initializers.normal(1.0)
        )
        self.lstm = Core("lstm", self.size, self.dtype)

    def __call__(self, mission: Array) -> Array:
        """[..., words] -> [..., size]; zero if there are no words."""
        words = jnp.moveaxis(mission, -1, 0)
        empty = jnp.zeros((*words.shape[1:], self.size), jnp.float32)
        _, states = self.lstm((empty, empty), self.embed(words), jnp.zeros(words.shape, bool))
        final = (words > 0) & (jax.lax.cumsum((words > 0).astype(jnp.int32), reverse=True) == 1)
        return jnp.where(final[..., None], states, 0).sum(0)


class FrameDecoder(nn.Module):
    """Multiplies v by an affine map of the action's embedding, and mirrors the convolutions."""

    vision: str
    dtype: DTypeLike

    @nn.compact
    def __call__(self, codes: Codes, action: Array) -> Array:
        layers, x = CONVOLUTIONS[self.vision][0], codes.vision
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
    """A head gets weights only if `init` calls it."""

    spec: Spec
    vision: str
    word_size: int
    language_size: int
    gate_vision: bool
    mixing_size: int | None
    core_sizes: tuple[int, ...]
    head_size: int
    dtype: DTypeLike

    def setup(self) -> None:
        layers, dtype = CONVOLUTIONS[self.vision][0], self.dtype
        action: Any = self.spec.action
        self.convs = [Conv(*layer, dtype=dtype) for layer in layers]
        if (mission := mission_of(self.spec.obs)) is not None:
            self.language = Language(max(mission.sizes), self.word_size, self.language_size, dtype)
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
        """Unrolls over [T, ...] rows."""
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
        """The next frame, less any edge that the convolutions never see.

        The action is embedded by the transpose of the policy's output matrix.
        """
        matrix = self.policy.variables["params"]["logits"]["kernel"]
        return self.frame_head(codes, jax.nn.one_hot(action, matrix.shape[1]) @ matrix.T)

    def predict_word(self, codes: Codes) -> Array:
        """Logits over the vocabulary from v alone, through the transposed word embedding."""
        # Unscaled logits overshoot in the first steps, after which plain ReLUs here are all dead.
        hidden = nn.leaky_relu(self.word_head(_flat(codes.vision)), 0.1)
        return self.language.embed.attend(hidden) / math.sqrt(self.word_size)

    def predict_reward(self, codes: Codes) -> Array:
        """Logits [..., 3] from the codes [frames, ...] of consecutive frames."""
        return self.reward_head(jnp.concatenate(list(codes.joined), -1))

    def cell_values(self, unrolled: Unrolled) -> Array:
        """Q for each cell of the `controlled_area`."""
        area, cell = controlled_area(unrolled.codes.frame)
        return self.pixel_head(unrolled.core, area.shape[-3] // cell, area.shape[-2] // cell)
