"""Observations and rendering for a team on a grid. Cells are (row, column)."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.types import PyTree

Colour = tuple[int, int, int]
_VOICE = (250, 190, 30)


def windows(places: Array, vision: int) -> Array:
    """[A, 2] places -> [A, (2 vision + 1)^2, 2], the cells around each in row-major order."""
    offsets = np.indices((2 * vision + 1,) * 2).reshape(2, -1).T - vision
    return places[:, None] + offsets


def count_at(cells: Array, places: Array, present: ArrayLike = True) -> Array:
    """How many of the [N, 2] places that are `present` lie on each of [..., 2] cells."""
    rows, columns = (cells[..., axis, None] == places[:, axis] for axis in (0, 1))
    return (rows & columns & present).sum(-1, jnp.float32)


def draw_team(
    ground: np.ndarray, places: np.ndarray, colours: Sequence[Colour | None], extras: PyTree
) -> np.ndarray:
    """Draws discs on [rows, columns, 3] cells, with a halo on those that `extras` has "talking".

    A disc without a colour is left out, and those that share a cell are spread over it.
    """
    from PIL import Image, ImageDraw

    unit = 2 * max(360 // len(ground), 8)  # drawn large, then smoothed
    pixels = np.asarray(ground, np.uint8).repeat(unit, 0).repeat(unit, 1)
    pixels[::unit] = pixels[:, ::unit] = 150
    image = Image.fromarray(pixels)
    pen = ImageDraw.Draw(image)
    talking = np.flatnonzero((extras or {}).get("talking", []))
    shown = [i for i, colour in enumerate(colours) if colour is not None]
    for i in shown:
        sharing = [j for j in shown if (places[j] == places[i]).all()]
        angle, crowded = 2 * np.pi * sharing.index(i) / len(sharing), len(sharing) > 1
        row, column = places[i] + 0.5 + 0.25 * crowded * np.array([np.sin(angle), np.cos(angle)])
        centre, radius = (column * unit, row * unit), (0.15 if crowded else 0.27) * unit
        if i in talking:
            pen.circle(centre, 1.5 * radius, _VOICE)
        pen.circle(centre, radius, colours[i])
    return np.asarray(image.reduce(2))
