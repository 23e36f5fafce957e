"""Spaces, observations and options of gymnax, Gymnasium and envpool, in our terms."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.settings import Setting
from jaxrl.spaces import Box, Discrete, MultiDiscrete, Space

MASK_KEY = "action_mask"
# What another library's constructor raises for a value that it cannot use.
OPTION_ERRORS = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)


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
        with np.errstate(over="ignore"):  # a bound beyond float32 is no bound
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


def first_values(space: Any) -> Any:
    """What each part of a space counts from, as a pytree. Our discrete spaces count from 0."""
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return {name: first_values(part) for name, part in parts.items()}
    if parts is not None:
        return tuple(map(first_values, parts))
    return getattr(space, "start", 0)


def start_constants(obs_space: Any, action_space: Any) -> dict[str, Any]:
    """Spec constants from which an export undoes the shifts. Most spaces need none."""
    obs = jax.tree.leaves(split_mask(first_values(obs_space))[0])
    starts = [tuple(np.ravel(x).tolist()) for x in (*obs, first_values(action_space))]
    return {"starts": tuple(starts)} if any(map(any, starts)) else {}


def from_zero(obs: Any, firsts: Sequence[Any]) -> Any:
    """Shifts observations to count from 0, given the leaves of their space's `first_values`."""
    arrays, structure = jax.tree.flatten(obs)
    pairs = zip(arrays, firsts, strict=True)
    return jax.tree.unflatten(structure, [x - first if np.any(first) else x for x, first in pairs])


def find_id(library: str, name: str, ids: Collection[str], listing: str) -> str:
    """`name` if it is among `ids`, or else its latest version. `listing` is code that shows all."""
    if name in ids:
        return name
    if versions := [each for each in ids if re.fullmatch(rf"{re.escape(name)}-v\d+", each)]:
        return max(versions, key=lambda each: int(each.rpartition("-v")[2]))
    by_lowercase = {each.lower(): each for each in ids}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.4)
    advice = f"Did you mean {by_lowercase[nearest[0]]!r}? " if nearest else ""
    raise BadInput(f"Unknown {library} environment {name!r}. {advice}{listing} has them all.")


def plain_settings(defaults: dict[str, Any], bounds: Mapping[str, float]) -> dict[str, Setting]:
    """A setting for each default that is a number, a truth value or text."""
    defaults = {
        name: np.zeros((), x.dtype).item() if getattr(x, "shape", None) == () else x
        for name, x in defaults.items()
    }
    return {
        name: Setting(name, type(default), default, bounds)
        for name, default in defaults.items()
        if type(default) in (bool, int, float, str)
    }
