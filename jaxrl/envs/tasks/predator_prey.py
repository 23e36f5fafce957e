"""Predator-Prey (Singh, Jain and Sukhbaatar 2019, arXiv:1812.09755)."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.envs.tasks.team_grid import count_at, draw_team, windows
from jaxrl.envs.team import TeamEnv
from jaxrl.errors import BadInput
from jaxrl.settings import static
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.types import PyTree, Spec, TimeStep

_MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)])  # up, right, down, left, stay
_UNIT = 0.05
_GROUND, _PREDATOR, _PREY = (245, 245, 240), (60, 110, 190), (60, 160, 90)


class Hunt(NamedTuple):
    places: Array  # [predators + 1, 2]; the prey is last
    time: Array


class PredatorPrey(TeamEnv):
    """Short-sighted predators search a grid for a prey that does not move."""

    size: int = static(5, "The side length of the grid, in cells.", low=2, high=1000)
    predators: int = static(3, "How many predators there are.", low=1, high=1000)
    vision: int = static(0, "How many cells an agent sees in each direction.", low=0, high=20)
    mode: Literal["mixed", "cooperative", "competitive"] = static(
        "mixed",
        "A predator on the prey receives no reward (mixed), or a reward that rises (cooperative) "
        "or falls (competitive) with the number of predators there.",
    )
    enemy_comm: bool = static(
        False, "Make the prey the last agent, which can communicate but not move."
    )
    no_stay: bool = static(False, "Remove the action that stays in place.")

    @property
    def agents(self) -> int:
        return self.predators + self.enemy_comm

    @property
    def spec(self) -> Spec:
        if self.predators >= self.size**2:
            raise BadInput(
                f"{self.predators} predators and the prey do not fit on {self.size**2} cells. "
                "Use fewer predators or a larger size."
            )
        seen = (2 * self.vision + 1) ** 2
        obs = {"cells": MultiDiscrete((self.size**2 + 2,) * seen), "counts": Box((seen, 2))}
        return Spec(
            obs,
            Discrete(len(_MOVES) - self.no_stay),
            agents=self.agents,
            horizon=self.max_steps,
            constants={"enemies": int(self.enemy_comm)},
        )

    def reset(self, key: Array, progress: ArrayLike) -> tuple[Hunt, TimeStep]:
        cells = _distinct(key, self.predators + 1, self.size**2)
        state = Hunt(jnp.stack(jnp.divmod(cells, self.size), -1), jnp.int32(0))
        stats = self._stats(jnp.zeros(self.predators), jnp.array(False))
        return state, TimeStep.start(self._observe(state), agents=self.agents, stats=stats)

    def step(
        self, state: Hunt, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[Hunt, TimeStep]:
        predators, prey = state.places[:-1], state.places[-1:]
        moved = jnp.clip(
            predators + jnp.asarray(_MOVES)[action[: self.predators]], 0, self.size - 1
        )
        predators = jnp.where((predators == prey).all(-1, keepdims=True), predators, moved)
        state = Hunt(jnp.concatenate([predators, prey]), state.time + 1)

        arrived = (predators == prey).all(-1)
        count = arrived.sum()
        shares: dict[str, ArrayLike] = {
            "mixed": 0,
            "cooperative": count,
            "competitive": 1 / jnp.maximum(count, 1),
        }
        reward = _UNIT * jnp.where(arrived, shares[self.mode], -1)
        stats = self._stats(reward, arrived.all())
        if self.enemy_comm:
            reward = jnp.append(reward, _UNIT * (count == 0))
        done = arrived.all() & (self.mode == "mixed")
        return state, self.outcome(self._observe(state), reward, state.time, done, stats=stats)

    def render(self, state: Hunt, extras: PyTree = None) -> np.ndarray:
        ground = np.full((self.size, self.size, 3), _GROUND)
        return draw_team(
            ground, np.asarray(state.places), [_PREDATOR] * self.predators + [_PREY], extras
        )

    def _observe(self, state: Hunt) -> dict[str, Array]:
        cells = windows(state.places[: self.agents], self.vision)
        inside = ((cells >= 0) & (cells < self.size)).all(-1)
        ids = jnp.where(inside, cells[..., 0] * self.size + cells[..., 1], self.size**2 + 1)
        counts = [count_at(cells, state.places[-1:]), count_at(cells, state.places[:-1])]
        return {"cells": ids, "counts": jnp.stack(counts, -1)}

    def _stats(self, rewards: Array, success: Array) -> dict[str, Array]:
        """Returns the stats. The reported return counts only the predators' rewards."""
        stats = {"reward": rewards.mean()}
        return stats if self.mode == "competitive" else stats | {"success": success}


def _distinct(key: Array, count: int, total: int) -> Array:
    """Draws distinct uniform integers below `total` from a Lehmer code, which needs no sort."""
    order = jnp.arange(count)

    def skip_taken(step: Array, picks: Array) -> Array:
        index = count - 2 - step
        return picks + ((order > index) & (picks >= picks[index]))

    picks = jax.random.randint(key, (count,), 0, total - order)
    return jax.lax.fori_loop(0, count - 1, skip_taken, picks, unroll=count <= 16)


PREDATOR_PREY = {
    "PredatorPrey-easy": PredatorPrey(),
    "PredatorPrey-medium": PredatorPrey(size=10, predators=5, vision=1, max_steps=40),
    "PredatorPrey-hard": PredatorPrey(size=20, predators=10, vision=1, max_steps=80),
}
