"""Converts the spaces and observations of other libraries to jaxrl's."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.spaces import Box, Discrete, MultiDiscrete, Space

MASK_KEY = "action_mask"
# The training loop reserves these names, so another library's statistics are renamed.
RENAMED_STATS = {name: f"info_{name}" for name in ("reward", "game_over", "return", "length")}


def convert_space(space: Any) -> Any:
    """Converts another library's space to a pytree of jaxrl's spaces."""
    return jax.tree.map(_converted, nested(space))


def nested(space: Any) -> Any:
    """Unpacks a composite space into dicts and tuples of the library's own simple spaces."""
    if isinstance(parts := getattr(space, "spaces", space), Mapping):
        return {name: nested(part) for name, part in parts.items()}
    if isinstance(parts, list | tuple) and type(space).__name__ != "OneOf":
        return tuple(map(nested, parts))
    return space


def _converted(space: Any) -> Space:
    if isinstance(space, Space):
        return space
    if (sizes := getattr(space, "nvec", getattr(space, "num_categories", None))) is not None:
        return MultiDiscrete(np.asarray(sizes).tolist()) if np.ndim(sizes) else Discrete(int(sizes))
    if hasattr(space, "n"):
        return Discrete(int(space.n)) if space.shape == () else Box(space.shape, bool)
    if hasattr(space, "low"):
        shape = (space.shape,) if isinstance(space.shape, int) else space.shape
        with np.errstate(over="ignore"):  # a bound beyond float32 is no bound
            return Box(shape, jax.dtypes.canonicalize_dtype(space.dtype), space.low, space.high)
    raise BadInput(
        f"The space {type(space).__name__} has no fixed size, so it is not supported. "
        "Use Box, Discrete, MultiDiscrete or MultiBinary, or any Dict or Tuple of them."
    )


def arranged(like: Any, value: Any) -> Any:
    """Rebuilds a value in the containers of `like`, from any kind of mapping, record or list."""
    if isinstance(like, dict):
        entry = value.__getitem__ if isinstance(value, Mapping) else value.__getattribute__
        return {name: arranged(part, entry(name)) for name, part in like.items()}
    if isinstance(like, tuple):
        return tuple(arranged(*pair) for pair in zip(like, value, strict=True))
    return value


def split_mask(obs: Any) -> tuple[Any, Any]:
    """Takes the entry "action_mask" out of a dict of observations or of spaces, if it is there."""
    if not isinstance(obs, Mapping):
        return obs, None
    return {name: part for name, part in obs.items() if name != MASK_KEY}, obs.get(MASK_KEY)


def first_values(space: Any) -> tuple[Any, ...]:
    """Returns the first value of each observation array. jaxrl's discrete spaces start at 0."""
    starts = [getattr(part, "start", 0) for part in jax.tree.leaves(split_mask(nested(space))[0])]
    return tuple(np.asarray(x) if np.any(x) else 0 for x in starts)


def start_constants(space: Any) -> dict[str, Any]:
    """Returns the spec constant by which an export shifts observations. Most spaces need none."""
    starts = tuple(_as_tuples(np.asarray(x).tolist()) for x in first_values(space))
    return {"starts": starts} if any(map(np.any, starts)) else {}


def from_zero(obs: Any, firsts: Sequence[Any]) -> Any:
    """Shifts observations to count from 0, given their `first_values`."""
    arrays, structure = jax.tree.flatten(obs)
    pairs = zip(arrays, firsts, strict=True)
    return jax.tree.unflatten(
        structure, [x - np.asarray(at) if np.any(at) else x for x, at in pairs]
    )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
