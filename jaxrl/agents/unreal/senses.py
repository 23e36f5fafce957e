"""How the language-grounded agent reads an observation: which part is the frame, and its size."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.networks.torsos import CONVOLUTIONS, as_floats
from jaxrl.spaces import Box, Space

VisionKind = Literal["auto", "dense", "grid", "patches", "paper"]

VISIONS = {name: CONVOLUTIONS[name] for name in ("dense", "grid", "patches")}
VISIONS["paper"] = CONVOLUTIONS["nature"]._replace(smallest_side=84)


class Senses(NamedTuple):
    """An observation, split into the frame, the instruction and everything else."""

    frame: Array  # [..., height, width, channels], as floats
    mission: Array | None  # [..., words]
    others: list[Array]  # each [..., features]


def mission_of(obs: Any) -> Any:
    """Returns the instruction from an observation or from its spaces, or None if there is none."""
    return obs.get("mission") if isinstance(obs, Mapping) else None


def senses(spaces: Any, obs: Any, vision: str) -> Senses:
    """Splits an observation into `Senses`.

    The frame is the first image. If there is no image, it is a single pixel whose channels hold
    everything but the instruction.
    """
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
        side = VISIONS["paper"].smallest_side
        frame = jax.image.resize(frame, (*frame.shape[:-3], side, side, frame.shape[-1]), "linear")
    return Senses(frame, mission, others)


def frame_side(spaces: Any, vision: str) -> int:
    """The shorter side of the frame, after any resizing."""
    sides = [min(s.shape[:2]) for s in jax.tree.leaves(spaces) if _is_image(s)]
    if not sides:
        return 1
    return VISIONS["paper"].smallest_side if vision == "paper" else sides[0]


def vision_for(spaces: Any, kind: str) -> str:
    """Resolves auto to the largest convolutions that fit."""
    side = frame_side(spaces, kind)
    fitting = [name for name, (_, smallest) in VISIONS.items() if smallest <= side]
    return fitting[-1] if kind == "auto" else kind


def controlled_area(frame: Array) -> tuple[Array, int]:
    """Crops a frame for pixel control, and returns it with the side of a cell.

    The crop is central, and has an even number of cells in each direction. A cell is 4 x 4 pixels,
    or one square of a small grid.
    """
    cell = 4 if min(frame.shape[-3:-1]) >= VISIONS["patches"].smallest_side else 1
    for axis in (-3, -2):
        spare = frame.shape[axis] % (2 * cell)
        frame = jax.lax.slice_in_dim(
            frame, spare // 2, frame.shape[axis] - spare + spare // 2, axis=axis
        )
    return frame, cell


def _is_image(space: Space) -> bool:
    return isinstance(space, Box) and len(space.shape) == 3
