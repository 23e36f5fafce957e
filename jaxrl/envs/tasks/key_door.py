"""Two rooms and a locked door: fetch the key, then reach the goal."""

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

_MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)], np.int32)  # up, down, left, right
_WALL, _FLOOR, _DOOR = (45, 50, 60), (235, 235, 230), (170, 110, 60)
_KEY, _GOAL, _AGENT = (240, 190, 50), (90, 190, 110), (70, 130, 200)


class State(NamedTuple):
    agent: Array  # (row, column), as are the key and the goal
    key: Array
    goal: Array
    has_key: Array
    time: Array


class KeyDoor(Env):
    """A key in the first room opens the door to the second, where the goal gives a reward of 1."""

    room: int = static(5, "The side length of each square room, in cells.", low=2, high=100)
    max_steps: int = static(100, "The time limit of an episode, in steps.", low=1, below=2**31)

    @property
    def spec(self) -> Spec:
        cells = self.room * (2 * self.room + 1) + 2 * self.room**2
        return Spec(Box((cells + 1,), low=0, high=1), Discrete(4))

    def reset(self, key: Array, progress: ArrayLike) -> tuple[State, TimeStep]:
        cells = self.room**2
        limits = jnp.array([cells, cells - 1, cells])
        start, offset, goal = jax.random.randint(key, (3,), 0, limits, jnp.int32)
        drawn = jnp.stack([start, (start + 1 + offset) % cells, goal])
        agent, key_cell, goal = jnp.stack(jnp.divmod(drawn, self.room), -1)
        state = State(
            agent, key_cell, goal.at[1].add(self.room + 1), jnp.array(False), jnp.int32(0)
        )
        return state, TimeStep.start(self._observe(state), stats={"success": jnp.array(False)})

    def step(
        self, state: State, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[State, TimeStep]:
        corner = np.array([self.room - 1, 2 * self.room], np.int32)
        target = jnp.clip(state.agent + jnp.asarray(_MOVES)[action], 0, corner)
        is_open = (target[1] != self.room) | ((target[0] == self.room // 2) & state.has_key)
        agent = jnp.where(is_open, target, state.agent)
        has_key = state.has_key | (agent == state.key).all()
        state = state._replace(agent=agent, has_key=has_key, time=state.time + 1)
        won, late = (agent == state.goal).all(), state.time >= self.max_steps
        return state, TimeStep.after(self._observe(state), won, won, late, stats={"success": won})

    def render(self, state: State, extras: PyTree = None) -> np.ndarray:
        cells = np.full((self.room + 2, 2 * self.room + 3, 3), _WALL)
        inside = cells[1:-1, 1:-1]
        inside[:, : self.room] = inside[:, self.room + 1 :] = _FLOOR
        inside[self.room // 2, self.room] = _FLOOR if state.has_key else _DOOR
        inside[tuple(state.key)] = _FLOOR if state.has_key else _KEY
        inside[tuple(state.goal)] = _GOAL
        inside[tuple(state.agent)] = _AGENT
        return enlarge(cells)

    def _observe(self, state: State) -> Array:
        """Returns the one-hot positions of the agent, the key and the goal, and then `has_key`.

        The agent's position is in the whole grid, and the other two are within their rooms.
        """

        def one_hot(cell: Array, left: int, width: int) -> Array:
            return cell[0] * width + cell[1] - left == jnp.arange(self.room * width)

        agent = one_hot(state.agent, 0, 2 * self.room + 1)
        key = one_hot(state.key, 0, self.room) & ~state.has_key
        goal = one_hot(state.goal, self.room + 1, self.room)
        return jnp.hstack([agent, key, goal, state.has_key], jnp.float32)
