"""Spaces and observations of gymnax and Gymnasium, in our terms."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.spaces import Box, Discrete, MultiDiscrete, Space

MASK_KEY = "action_mask"


def convert_space(space: Any) -> Any:
    """A pytree of our spaces."""
    if isinstance(space, Space):
        return space
    if isinstance(parts := getattr(space, "spaces", space), Mapping):
        return {name: convert_space(part) for name, part in parts.items()}
    if isinstance(parts, list | tuple):
        return tuple(map(convert_space, parts))
    if hasattr(space, "nvec") and np.ndim(space.nvec) == 1:
        return MultiDiscrete(space.nvec)
    if hasattr(space, "n") and space.shape == ():
        return Discrete(int(space.n))
    if hasattr(space, "n"):
        return Box(space.shape, bool)
    if hasattr(space, "low"):
        shape = (space.shape,) if isinstance(space.shape, int) else space.shape
        return Box(shape, jax.dtypes.canonicalize_dtype(space.dtype), space.low, space.high)
    raise BadInput(
        f"The space {type(space).__name__} is not supported. "
        "Use Box, Discrete or MultiDiscrete, or a Dict or Tuple of them."
    )


def convert_action_space(space: Any) -> Space:
    """One of our spaces. A tuple of Discrete spaces becomes a MultiDiscrete."""
    action = convert_space(space)
    if isinstance(action, tuple) and all(isinstance(part, Discrete) for part in action):
        return MultiDiscrete(tuple(part.n for part in action))
    if isinstance(action, Box) and action.dtype == bool and len(action.shape) == 1:
        return MultiDiscrete((2,) * action.shape[0])
    if not isinstance(action, Space) or (isinstance(action, Box) and action.dtype.kind != "f"):
        raise BadInput(
            f"The action space {type(space).__name__} of {action} is not supported. "
            "Use one Discrete, MultiDiscrete or float Box."
        )
    return action


def split_mask(obs: Any) -> tuple[Any, Any]:
    """Takes the entry "action_mask" out of a dict of observations or of spaces, if it is there."""
    if not isinstance(obs, Mapping):
        return obs, None
    return {name: part for name, part in obs.items() if name != MASK_KEY}, obs.get(MASK_KEY)
