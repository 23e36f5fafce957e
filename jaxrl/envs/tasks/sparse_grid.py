"""An open grid whose only reward is too far away to find by chance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.envs.drawing import enlarge
from jaxrl.settings import static
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Env, PyTree, Spec, TimeStep

_MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)], np.int32)  # up, right, down, left
_FLOORS = np.array([(238, 240, 244), (226, 229, 235)])
_GOAL, _WALKER = (230, 140, 50), (70, 130, 200)


class Walker(NamedTuple):
    position: Array  # [2]: row and column
    time: Array


class SparseGrid(Env):
    """Walk from the top left corner to the bottom right one.

    Arriving gives a reward of 1 and ends the episode.
    """

    size: int = static(12, "The side length of the grid, in cells.", low=2, high=256)
    max_steps: int | None = static(
        None,
        "The time limit in steps; none leaves time only for the shortest paths.",
        low=1,
        below=2**31,
    )
    noise: int = static(
        0, "How many new random numbers to append to each observation.", low=0, high=100_000
    )

    @property
    def spec(self) -> Spec:
        return Spec(Box((self.size**2 + self.noise,), low=0, high=1), Discrete(len(_MOVES)))

    def reset(self, key: Array, progress: ArrayLike) -> tuple[Walker, TimeStep]:
        state = Walker(jnp.zeros(2, jnp.int32), jnp.int32(0))
        return state, TimeStep.start(self._observe(state, key))

    def step(
        self, state: Walker, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[Walker, TimeStep]:
        corner = self.size - 1
        position = jnp.clip(state.position + jnp.asarray(_MOVES)[action], 0, corner)
        state, arrived = Walker(position, state.time + 1), (position == corner).all()
        late = state.time >= (self.max_steps or 2 * corner)
        return state, TimeStep.after(self._observe(state, key), arrived, arrived, late)

    def render(self, state: Walker, extras: PyTree = None) -> np.ndarray:
        cells = _FLOORS[np.indices((self.size, self.size)).sum(0) % 2]
        cells[-1, -1] = _GOAL
        cells[tuple(np.asarray(state.position))] = _WALKER
        return enlarge(cells)

    def _observe(self, state: Walker, key: Array) -> Array:
        row, column = state.position
        cell = jax.nn.one_hot(row * self.size + column, self.size**2, dtype=jnp.float32)
        return jnp.concatenate([cell, jax.random.uniform(key, (self.noise,), jnp.float32)])
