"""Observations and actions as an environment has them, and the way to and from an agent's form.

The two differ where a discrete space does not count from 0, and where an action has several parts.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import spaces
from jaxrl.errors import BadInput
from jaxrl.types import PyTree, Spec


def starts(spec: Spec) -> PyTree:
    """What the environment's own observations count from, repeated over stacked frames."""

    def repeated(start: Any, space: spaces.Space) -> Any:
        return np.tile(start, space.shape[-1] // np.shape(start)[-1]) if np.ndim(start) else start

    parts, structure = jax.tree.flatten(spec.obs)
    return jax.tree.unflatten(
        structure, map(repeated, spec.constants.get("starts", [0] * len(parts)), parts)
    )


def raw_observation(spec: Spec, obs: PyTree) -> PyTree:
    return jax.tree.map(lambda x, at: x + at if np.any(at) else x, obs, starts(spec))


def raw_action(spec: Spec, action: Any, xp: Any) -> PyTree:
    """In the environment's nesting, types and bounds. A flat tuple of choices stays one array."""
    if (actions := spec.constants.get("actions")) is None:
        return action
    own = actions.decode(action, xp)
    return xp.stack(own, -1) if actions.is_vector and isinstance(own, tuple) else own


def raw_action_shapes(spec: Spec) -> PyTree:
    return jax.eval_shape(lambda: raw_action(spec, spaces.zeros(spec.action), jnp))


def agent_action(spec: Spec, raw: PyTree, xp: Any) -> Any:
    """The reverse of `raw_action`, for [N] actions. It gives floats, and NaN for a wrong choice."""
    flat = xp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(raw)], 1, dtype="float32")
    if (actions := spec.constants.get("actions")) is not None:
        flat = actions.encode(flat, xp)
    if sizes := spaces.sizes_of(spec.action):
        choices = spaces.nan_unless_choice(flat[:, : len(sizes)], sizes, xp)
        flat = xp.concatenate([choices, flat[:, len(sizes) :]], 1)
    return flat.reshape(len(flat), *spec.action.shape)


def named(name: str, tree: PyTree) -> dict[str, Any]:
    """The arrays of a tree in their order, under names such as "obs" or "obs.position"."""
    return {
        ".".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def arranged(like: PyTree, value: Any, name: str) -> PyTree:
    """A user's value as arrays in the nesting of `like`. Entries that `like` lacks are left out."""
    if isinstance(like, dict):
        value = value._asdict() if hasattr(value, "_asdict") else value
        if not isinstance(value, Mapping) or like.keys() - value.keys():
            found = list(value) if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise BadInput(f"{name} must be a dict with the entries {list(like)}, not {found}.")
        return {key: arranged(part, value[key], f"{name}.{key}") for key, part in like.items()}
    if isinstance(like, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(like):
            raise BadInput(f"{name} must be a tuple of {len(like)} parts.")
        return tuple(arranged(part, value[n], f"{name}.{n}") for n, part in enumerate(like))
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError:
        shapes = [np.shape(row) for row in value]
        row = next(n for n, shape in enumerate(shapes) if shape != shapes[0])
        raise BadInput(
            f"Row {row} of {name} has shape {shapes[row]}, but row 0 has {shapes[0]}."
        ) from None
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{name} must be an array of numbers, but is {value!r:.60}.")
    return array


def checked_rows(space: Any, rows: np.ndarray, name: str, start: Any = 0) -> np.ndarray:
    """[N] values of a space, in its shape and type. Raises `BadInput` for the first bad row."""
    if rows.shape[1:] != space.shape and {rows.shape[1:], space.shape} != {(), (1,)}:
        raise BadInput(
            f"Row 0 of {name} has shape {rows.shape[1:]}, but the environment's have {space.shape}."
        )
    rows = rows.reshape(len(rows), *space.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        typed = rows.astype(space.dtype)
    is_float = typed.dtype.kind == "f"
    check_rows(np.isfinite(typed if is_float else rows), f"{name} holds a NaN or an infinity")
    if not is_float:
        check_rows(typed == rows, f"{name} holds a number that is no {typed.dtype}")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        inside = (start <= typed) & (
            typed - start < np.reshape(spaces.sizes_of(space), space.shape)
        )
        check_rows(inside, f"{name} is outside of {space}")
    return typed


def check_rows(good: np.ndarray, fault: str) -> None:
    if not good.all():
        raise BadInput(f"Row {np.argwhere(~good)[0, 0]} of {fault}. Correct or remove it.")


def newest_frame(frame: spaces.Space, stack: Any) -> Any:
    """The latest of the observations that `frame_stack` joined. `frame` is the space of one."""
    if not frame.shape:
        return stack[..., -1]
    if isinstance(frame, spaces.Box) and frame.channels_first:
        return stack[..., -frame.shape[0] :, :, :]
    return stack[..., -frame.shape[-1] :]
