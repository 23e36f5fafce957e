"""What multi-agent environments share: how an episode ends, views of a grid, and a picture."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.errors import BadInput
from jaxrl.settings import static
from jaxrl.types import Env, PyTree, TimeStep

Colour = tuple[int, int, int]
_VOICE = (250, 190, 30)


class TeamEnv(Env):
    """A base for multi-agent environments. Give `max_steps` to the spec as its `horizon`."""

    max_steps: int = static(20, "The step limit, which is a true ending.", low=1, high=100_000)
    done_threshold: int = static(1, "How many agents must be done to end the episode.", low=1)

    def outcome(
        self,
        obs: PyTree,
        reward: ArrayLike,
        time: ArrayLike,
        done: ArrayLike = False,
        terminal_reward: ArrayLike = 0.0,
        **others: Any,
    ) -> TimeStep:
        """The row that follows an action.

        Args:
            reward: [A].
            time: The steps taken so far, this one included.
            done: One flag for each agent, or one for all.
            terminal_reward: [A], added to the reward if the episode ends here.
            others: `alive`, `action_mask`, `stats` and `labels`, as in `TimeStep`.
        """
        flags = jnp.broadcast_to(jnp.asarray(done, bool), jnp.shape(reward))
        if self.done_threshold > len(flags):
            raise BadInput(
                f"done_threshold is {self.done_threshold}, but there are only {len(flags)} agents. "
                "Lower it."
            )
        last = (flags.sum() >= self.done_threshold) | (jnp.asarray(time) >= self.max_steps)
        return TimeStep.after(obs, reward + jnp.where(last, terminal_reward, 0), last, **others)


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
