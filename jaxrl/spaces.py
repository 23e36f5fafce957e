"""Observation and action spaces. They are hashable, so they can be static under jit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

__all__ = ["Box", "Discrete", "MultiDiscrete", "Space"]


@dataclasses.dataclass(frozen=True)
class Discrete:
    """An integer from 0 to n - 1."""

    n: int
    shape = ()
    dtype = np.dtype("int32")

    @property
    def choices(self) -> int:
        """The number of logits, and the width of an action mask."""
        return self.n


@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """A vector whose entry i is an integer from 0 to sizes[i] - 1.

    For observations, `sizes` may be an array of any shape. It is stored flattened.
    """

    sizes: tuple[int, ...]
    shape: tuple[int, ...] = dataclasses.field(init=False, repr=False)
    dtype = np.dtype("int32")

    def __post_init__(self) -> None:
        sizes = np.array(list(self.sizes), int)
        object.__setattr__(self, "sizes", tuple(sizes.ravel().tolist()))
        object.__setattr__(self, "shape", sizes.shape)

    @property
    def choices(self) -> int:
        """The number of logits and the width of an action mask, with all entries concatenated."""
        return sum(self.sizes)


class Box:
    """An array with optional bounds. A bound near the largest float32 counts as infinite."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike = np.float32,
        low: ArrayLike = -np.inf,
        high: ArrayLike = np.inf,
        *,
        channels_first: bool | None = None,
    ) -> None:
        """`channels_first` gives an image's layout. By default it is inferred from the shape."""
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        if channels_first is None and len(self.shape) == 3:
            channels, *sides = self.shape
            channels_first = channels <= 16 and min(sides) >= max(16, 2 * channels)
        self.channels_first = bool(channels_first) and len(self.shape) == 3
        self.low, self.high = (np.broadcast_to(_bound(x), self.shape) for x in (low, high))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Box)
            and (self.dtype, self.channels_first) == (other.dtype, other.channels_first)
            and np.array_equal(self.low, other.low)
            and np.array_equal(self.high, other.high)
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"Box({self.shape}, {self.dtype})"


def _bound(value: ArrayLike) -> np.ndarray:
    bound = np.asarray(value, np.float32)
    return np.where(np.abs(bound) >= 1e38, np.copysign(np.float32(np.inf), bound), bound)


@dataclasses.dataclass(frozen=True)
class Mixed:
    """An action with a discrete and a continuous part, as one float vector in that order."""

    discrete: MultiDiscrete
    continuous: Box  # a vector
    dtype = np.dtype("float32")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.discrete.shape[0] + self.continuous.shape[0],)

    @property
    def choices(self) -> int:
        return self.discrete.choices


Space = Discrete | MultiDiscrete | Box | Mixed


def sizes_of(space: Space) -> tuple[int, ...]:
    """Returns the number of possible values of each discrete entry of a space."""
    if isinstance(space, Mixed):
        space = space.discrete
    if isinstance(space, Box):
        return ()
    return (space.n,) if isinstance(space, Discrete) else space.sizes


def nan_unless_choice(x: Any, sizes: tuple[int, ...], xp: Any) -> Any:
    """Puts NaN in each entry of [..., len(sizes)] that is not an integer in [0, its size)."""
    return xp.where((x == xp.round(x)) & (x >= 0) & (x < np.array(sizes)), x, np.nan)


def like(box: Box, shape: tuple[int, ...], dtype: DTypeLike, *bounds: ArrayLike) -> Box:
    """Returns a new Box with the same image layout as `box`."""
    return Box(shape, dtype, *bounds, channels_first=box.channels_first)


def zeros(spaces: Any, *leading: int) -> Any:
    """An all-zero value for a pytree of spaces, with `leading` axes in front."""
    return jax.tree.map(lambda space: jnp.zeros((*leading, *space.shape), space.dtype), spaces)


def sample(space: Space, key: jax.Array, allowed: jax.Array | None = None) -> jax.Array:
    """Draws an action uniformly from those `allowed`. Unbounded Box entries are standard normal."""
    if isinstance(space, Mixed):
        keys = jax.random.split(key)
        parts = sample(space.discrete, keys[0], allowed), sample(space.continuous, keys[1])
        return jnp.concatenate(parts, dtype=space.dtype)
    if isinstance(space, Box):
        bounded = np.isfinite(space.low) & np.isfinite(space.high)
        low, high = np.where(bounded, space.low, 0), np.where(bounded, space.high, 1)
        uniform = jax.random.uniform(key, space.shape, minval=low, maxval=high)
        normal = jnp.clip(jax.random.normal(key, space.shape), space.low, space.high)
        return jnp.where(bounded, uniform, normal).astype(space.dtype)
    sizes = sizes_of(space)
    scores = jax.random.uniform(key, (sum(sizes),))
    if allowed is not None:
        scores += 2 * allowed
    return jnp.stack([part.argmax() for part in jax.lax.split(scores, sizes)]).reshape(space.shape)
