"""Converts between an environment's nested action space and the single array of an agent.

That array lists the discrete choices, counted from 0, and then the continuous values, which the
code calls numbers. The entries of a dict are in the order of their names. The functions here take
NumPy or `jax.numpy` as `xp`, and accept any leading axes.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.envs.foreign import convert_space, nested
from jaxrl.errors import BadInput
from jaxrl.spaces import Box, Discrete, Mixed, MultiDiscrete, Space, nan_unless_choice, sizes_of

_MOST_CHOICES = 256  # an integer Box with a wider range is treated as continuous, and rounded


class Part(NamedTuple):
    """One array of an action, with the environment's own type and bounds."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: tuple[float, ...]
    high: tuple[float, ...]
    is_choice: bool

    @staticmethod
    def of(space: Any) -> "Part":
        ours, dtype = convert_space(space), np.dtype(space.dtype)
        if not isinstance(ours, Box):
            low = np.broadcast_to(getattr(space, "start", 0), ours.shape).astype(np.int64)
            high = low + np.reshape(sizes_of(ours), ours.shape) - 1
        elif ours.dtype == bool:
            low, high = np.zeros(ours.shape, int), np.ones(ours.shape, int)
        else:
            ends = space.low, space.high
            low, high = (np.broadcast_to(x, ours.shape).astype(dtype) for x in ends)
        is_narrow = dtype.kind != "f" and (high.astype(float) - low < _MOST_CHOICES).all()
        lows, highs = (tuple(x.ravel().tolist()) for x in (low, high))
        return Part(ours.shape, dtype, lows, highs, bool(is_narrow) or not isinstance(ours, Box))

    def decode(self, x: Any, xp: Any) -> Any:
        """[..., entries] -> [..., *shape], within the bounds."""
        dtype = self.dtype if xp is np else jax.dtypes.canonicalize_dtype(self.dtype)
        if self.is_choice:
            x = x.astype(np.int32) + np.array(self.low) if any(self.low) else x
        else:
            # After a NaN the rollout still runs to its end, and must not crash the simulator.
            x = xp.nan_to_num(x) if dtype.kind == "f" else xp.round(xp.nan_to_num(x))
            x = xp.clip(x, *_inside(self, dtype, exact=xp is np))
        x = x.astype(dtype).reshape((*x.shape[:-1], *self.shape))
        return x[()] if self.is_choice else x  # NumPy's scalar can index a table, or a dict


@dataclasses.dataclass(frozen=True)
class Actions:
    """An environment's action space, with the conversion from an agent's array to its actions."""

    structure: Any  # the tree structure of the parts
    parts: tuple[Part, ...]
    joint: bool = False  # the choices form a single one, since the mask covers their combinations

    @staticmethod
    def of(space: Any, mask: Any = None) -> "Actions":
        """Describes `space`. If there are action masks, `mask` is an example or their spaces."""
        leaves, structure = jax.tree.flatten(nested(space))
        actions = Actions(structure, tuple(map(Part.of, leaves)))
        if not (sizes := actions.sizes) and not actions.bounds[0].size:
            raise BadInput(f"The action space {space} is empty. Give it at least one action.")
        if mask is None:
            return actions
        shapes = [x.shape if hasattr(x, "shape") else () for x in jax.tree.leaves(mask)]
        has_rows = shapes == [(len(sizes), *set(sizes))]
        if shapes == [sizes] and len(sizes) > 1 and not has_rows:
            return dataclasses.replace(actions, joint=True)
        if (given := sum(map(math.prod, shapes))) != sum(sizes) or not sizes:
            raise BadInput(
                f"The action mask has {given} entries, but the actions have {sum(sizes)} choices. "
                "Give one entry for each value of each discrete part, side by side."
            )
        return actions

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of values of each of the agent's discrete choices."""
        return (math.prod(self._own_sizes),) if self.joint else self._own_sizes

    @functools.cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of the agent's continuous values, in float32."""
        pairs = [
            _inside(part, part.dtype, exact=False) for part in self.parts if not part.is_choice
        ]
        low, high = np.concatenate([np.zeros((2, 0)), *pairs], 1, dtype=np.float32)
        return low, high

    @functools.cached_property
    def space(self) -> Space:
        """The action space as the agent sees it."""
        single = self.parts[0].shape if self.structure == jax.tree.structure(0) else None
        if single is not None and not self.sizes:
            return Box(single, np.float32, *(x.reshape(single) for x in self.bounds))
        return flat_space(self.sizes, *self.bounds, scalar=single == () or self.joint)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether a JAX environment can take the agent's array as it is."""
        if self.structure == jax.tree.structure(0) and not self.parts[0].is_choice:
            return self.parts[0].dtype.kind == "f"
        return self.is_vector and not self.joint and not any(any(p.low) for p in self.parts)

    @functools.cached_property
    def is_vector(self) -> bool:
        """Whether the environment's own action is a discrete choice, or a flat vector of them."""
        if not all(part.is_choice for part in self.parts):
            return False
        if self.structure == jax.tree.structure(0):
            return len(self.parts[0].shape) <= 1
        is_tuple = self.structure == jax.tree.structure((0,) * len(self.parts))
        return is_tuple and not any(part.shape for part in self.parts)

    def decode(self, action: Any, xp: Any) -> Any:
        """Converts an agent's action to the environment's own form."""
        return self.assemble(*split(self.space, action), xp)

    def encode(self, flat: Any, xp: Any) -> Any:
        """Reverses `decode`, given [N, entries] floats with the parts side by side."""
        is_choice = np.array([part.is_choice for part in self.parts for _ in part.low], bool)
        low = np.concatenate([part.low for part in self.parts])[is_choice]
        choices = flat[:, is_choice] - low.astype(np.float32)
        if self.joint:
            sizes = self._own_sizes
            strides = np.array([math.prod(sizes[n + 1 :]) for n in range(len(sizes))], np.float32)
            choices = (nan_unless_choice(choices, sizes, xp) * strides).sum(1, keepdims=True)
        return xp.concatenate([choices, flat[:, ~is_choice]], 1)

    def for_jax(self, action: Any) -> Any:
        return action if self.is_plain else self.decode(action, jax.numpy)

    def assemble(self, choices: Any, numbers: Any, xp: Any) -> Any:
        """Like `decode`, from [..., choices] and [..., numbers]. Extra entries are padding."""
        if self.joint:
            places = xp.unravel_index(choices[..., 0].astype(np.int32), self._own_sizes)
            choices = xp.stack(places, -1)
        left, arrays = [numbers, choices], []
        for part in self.parts:
            source = left[part.is_choice]
            arrays.append(part.decode(source[..., : len(part.low)], xp))
            left[part.is_choice] = source[..., len(part.low) :]
        return jax.tree.unflatten(self.structure, arrays)

    @property
    def _own_sizes(self) -> tuple[int, ...]:
        pairs = [x for p in self.parts if p.is_choice for x in zip(p.low, p.high, strict=True)]
        return tuple(int(high - low) + 1 for low, high in pairs)


def flat_space(sizes: tuple[int, ...], low: np.ndarray, high: np.ndarray, scalar: bool) -> Space:
    """Returns the space of these choices and numbers. With `scalar`, one choice is a `Discrete`."""
    numbers = Box(low.shape, np.float32, low, high)
    if not sizes:
        return numbers
    if low.size:
        return Mixed(MultiDiscrete(sizes), numbers)
    return Discrete(*sizes) if scalar else MultiDiscrete(sizes)


def split(space: Space, action: Any) -> tuple[Any, Any]:
    """Splits an agent's [..., *space.shape] into [..., choices] and [..., numbers]."""
    leading = action.shape[: action.ndim - len(space.shape)]
    flat, count = action.reshape((*leading, math.prod(space.shape))), len(sizes_of(space))
    return flat[..., :count], flat[..., count:]


def flat_mask(mask: Any, xp: Any, *leading: int) -> Any:
    """Flattens an environment's action mask, of any shape or nesting, to [*leading, choices]."""
    return xp.concatenate([xp.reshape(x, (*leading, -1)) for x in jax.tree.leaves(mask)], -1) != 0


@functools.cache
def _inside(part: Part, dtype: np.dtype[Any], exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns a part's bounds.

    Unless `exact`, they are moved inwards to the nearest float32 values that `dtype` can hold.
    """
    low, high = np.array(part.low, float), np.array(part.high, float)
    if dtype.kind != "f":
        limit = 2**31 - 128  # the largest float32 that is an int32
        low, high = np.maximum(low, -limit), np.minimum(high, limit)
    if exact:
        return low, high
    with np.errstate(over="ignore"):
        near_low, near_high = np.float32(low), np.float32(high)
    up = np.where(
        (near_low < low) & np.isfinite(near_low), np.nextafter(near_low, np.inf), near_low
    )
    over = (near_high > high) & np.isfinite(near_high)
    down = np.where(over, np.nextafter(near_high, -np.inf), near_high)
    return np.minimum(up, down), down
