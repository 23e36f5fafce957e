"""Renders gymnax's classic-control and MinAtar games, and grids in general."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw

from jaxrl.errors import BadInput

Point = tuple[float, float]
_INK, _BODY, _ACCENT = (45, 50, 60), (70, 130, 200), (230, 140, 50)
_PLANE_COLOURS = np.array(
    [
        (20, 22, 30),
        (90, 170, 255),
        (255, 110, 90),
        (150, 95, 90),
        (250, 205, 80),
        (120, 220, 130),
        (200, 130, 240),
        (90, 220, 220),
        (240, 240, 240),
        (250, 150, 200),
        (150, 160, 90),
    ],
    np.uint8,
)


def enlarge(cells: np.ndarray, side: int = 320) -> np.ndarray:
    """Enlarges a [rows, columns, 3] picture by an integer factor, to at most `side` pixels."""
    factor = max(1, side // max(cells.shape[:2]))
    return np.asarray(cells, np.uint8).repeat(factor, 0).repeat(factor, 1)


def draw_gymnax(env: Any, state: Any, params: Any) -> np.ndarray:
    """Draws a state of a bundled environment, or of one that wraps or extends it."""
    while hasattr(state, "env_state"):
        state = state.env_state
    while "_env" in vars(env):
        env = env._env
    for cls in type(env).__mro__:
        if ".minatar." in cls.__module__:
            planes = np.asarray(_observation(env, state)) > 0
            # The first plane wins, so that a ball shows over the bricks.
            return enlarge(_PLANE_COLOURS[planes.any(-1) * (planes.argmax(-1) + 1)])
        if cls.__name__ in _CLASSIC:
            canvas = _Canvas()
            _CLASSIC[cls.__name__](canvas, state, params)
            return canvas.pixels()
    raise BadInput(
        f"{type(env).__name__} cannot be drawn. Of gymnax's games, classic control and MinAtar "
        "can; for another, write a jaxrl.types.Env with a `render` method."
    )


@functools.partial(jax.jit, static_argnums=0)
def _observation(env: Any, state: Any) -> jax.Array:
    return env.get_obs(state)


class _Canvas:
    """A canvas on which x runs from -1.5 to 1.5, and y upwards from -1 to 1.

    It is drawn at a larger size and then scaled down, which smooths the edges.
    """

    UNIT = 240

    def __init__(self) -> None:
        self.image = Image.new("RGB", (3 * self.UNIT, 2 * self.UNIT), "white")
        self.pen = ImageDraw.Draw(self.image)

    def line(self, points: list[Point], width: float, colour: tuple[int, int, int]) -> None:
        self.pen.line([self._at(p) for p in points], colour, round(width * self.UNIT), "curve")

    def disc(self, centre: Point, radius: float, colour: tuple[int, int, int]) -> None:
        self.pen.circle(self._at(centre), radius * self.UNIT, colour)

    def rod(self, start: Point, angle: float, length: float, colour: tuple[int, int, int]) -> Point:
        """Draws a hinged rod, `angle` clockwise from upright, and returns its far end."""
        end = start[0] + length * math.sin(angle), start[1] + length * math.cos(angle)
        self.line([start, end], 0.07, colour)
        self.disc(end, 0.035, colour)
        self.disc(start, 0.035, _INK)
        return end

    def pixels(self) -> np.ndarray:
        return np.asarray(self.image.reduce(2))

    def _at(self, point: Point) -> Point:
        return (float(point[0]) + 1.5) * self.UNIT, (1 - float(point[1])) * self.UNIT


def _cart_pole(canvas: _Canvas, state: Any, params: Any) -> None:
    x = 1.3 * state.x / params.x_threshold
    canvas.line([(-1.5, -0.5), (1.5, -0.5)], 0.01, _INK)
    canvas.line([(x - 0.2, -0.5), (x + 0.2, -0.5)], 0.2, _BODY)
    canvas.rod((x, -0.42), state.theta, 0.9, _ACCENT)


def _pendulum(canvas: _Canvas, state: Any, params: Any) -> None:
    canvas.rod((0, 0), -state.theta, 0.8, _ACCENT)


def _acrobot(canvas: _Canvas, state: Any, params: Any) -> None:
    canvas.line([(-1.5, 0.45), (1.5, 0.45)], 0.01, _INK)
    elbow = canvas.rod((0, 0), math.pi - state.joint_angle1, 0.45, _BODY)
    canvas.rod(elbow, math.pi - state.joint_angle1 - state.joint_angle2, 0.45, _ACCENT)


def _mountain_car(canvas: _Canvas, state: Any, params: Any) -> None:
    def on_hill(position: float, height: float = 0.0) -> Point:
        across = (position - params.min_position) / (params.max_position - params.min_position)
        return 2.8 * across - 1.4, 0.6 * math.sin(3 * position) - 0.15 + height

    hill = np.linspace(params.min_position, params.max_position, 80)
    canvas.line([on_hill(position) for position in hill], 0.015, _INK)
    canvas.line([on_hill(params.goal_position), on_hill(params.goal_position, 0.3)], 0.03, _ACCENT)
    canvas.disc(on_hill(state.position, 0.09), 0.08, _BODY)


_CLASSIC: dict[str, Callable[[_Canvas, Any, Any], None]] = {
    "Acrobot": _acrobot,
    "CartPole": _cart_pole,
    "ContinuousMountainCar": _mountain_car,
    "MountainCar": _mountain_car,
    "Pendulum": _pendulum,
}
