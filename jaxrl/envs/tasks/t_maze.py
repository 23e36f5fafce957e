"""The repeated T-maze, after Vezhnevets et al. 2017 (arXiv:1703.01161)."""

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

UP, DOWN, LEFT, RIGHT = range(4)
_ARM = 2
_WALL, _FLOOR, _PAYING, _AGENT = (45, 50, 60), (235, 235, 230), (90, 190, 110), (70, 130, 200)


class State(NamedTuple):
    height: Array  # up the stem, from 0
    side: Array  # along the arms; negative is left
    paying_side: Array  # the end of the arm that gives the reward
    time: Array


class TMaze(Env):
    """A T-maze in which the end of one arm gives a reward of 1, the same arm for a whole episode.

    Reaching the end of either arm returns the agent to the start.
    """

    stem: int = static(
        10, "The length of the stem in cells, including the junction.", low=1, high=1000
    )
    max_steps: int = static(200, "The length of an episode, in steps.", low=1, below=2**31)

    @property
    def spec(self) -> Spec:
        return Spec(Box((self.stem + 2 * _ARM + 4 + 1,), low=0, high=1), Discrete(4))

    def reset(self, key: Array, progress: ArrayLike) -> tuple[State, TimeStep]:
        zero = jnp.int32(0)
        state = State(zero, zero, _ARM * jax.random.rademacher(key, (), jnp.int32), zero)
        return state, TimeStep.start(self._observe(state, -1, False))

    def step(
        self, state: State, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[State, TimeStep]:
        climb = (action == UP).astype(jnp.int32) - (action == DOWN)
        turn = (action == RIGHT).astype(jnp.int32) - (action == LEFT)
        height = jnp.clip(state.height + climb * (state.side == 0), 0, self.stem - 1)
        side = state.side + turn * (state.height == self.stem - 1)
        paid, stays = side == state.paying_side, jnp.abs(side) < _ARM
        state = State(height * stays, side * stays, state.paying_side, state.time + 1)
        obs = self._observe(state, action, paid)
        return state, TimeStep.after(obs, paid, False, state.time >= self.max_steps)

    def render(self, state: State, extras: PyTree = None) -> np.ndarray:
        cells, middle = np.full((self.stem + 2, 2 * _ARM + 3, 3), _WALL), _ARM + 1
        cells[1, 1:-1] = cells[1:-1, middle] = _FLOOR
        cells[1, middle + state.paying_side] = _PAYING
        cells[self.stem - state.height, middle + state.side] = _AGENT
        return enlarge(cells)

    def _observe(self, state: State, action: ArrayLike, reward: ArrayLike) -> Array:
        """Returns the one-hot cell, the one-hot last action, and its reward.

        The cells are numbered along the stem, and then along the arms from left to right.
        """
        in_arms = self.stem + _ARM + state.side - (state.side > 0)
        cell = jnp.where(state.side == 0, state.height, in_arms)
        parts = cell == jnp.arange(self.stem + 2 * _ARM), action == jnp.arange(4), reward
        return jnp.hstack(parts, jnp.float32)
