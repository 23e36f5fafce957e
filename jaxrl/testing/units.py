"""A wrapper that presents the same task in other units."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.envs.wrappers import EnvWrapper, Play
from jaxrl.settings import opaque, traced
from jaxrl.spaces import Box, Space
from jaxrl.types import PyTree, Spec, TimeStep

REWARD_FACTORS = (1e-6, 1e6)


class InOtherUnits(EnvWrapper):
    """Multiplies the rewards, and shifts and scales each float feature and bounded action."""

    reward_factor: float = traced(1.0, "Multiplies the rewards.")
    moves_observations: bool = opaque(True)

    @property
    def spec(self) -> Spec:
        spec = self.env.spec
        obs, state = jax.tree.map(self._observation_space, (spec.obs, spec.state))
        return dataclasses.replace(spec, obs=obs, state=state, action=_action_space(spec.action))

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        state, row = self.env.reset(key, progress)
        return state, self._converted(row)

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        state, row = self.env.step(state, self.original(action), key, progress)
        return state, self._converted(row)

    def original(self, action: Array) -> Array:
        """Converts an action to the wrapped environment's units."""
        space = self.env.spec.action
        if not _is_bounded(space):
            return action
        factor, shift = _change(space.shape)
        return action / factor - shift

    def _moves(self, space: Space) -> bool:
        return self.moves_observations and isinstance(space, Box) and space.dtype.kind == "f"

    def _observation_space(self, space: Any) -> Space:
        return _moved_box(space) if self._moves(space) else space

    def _converted(self, row: TimeStep) -> TimeStep:
        def moved(space: Space, x: Array) -> Array:
            return _moved(space.shape, x) if self._moves(space) else x

        spec, stats, labels = self.env.spec, dict(row.stats), dict(row.labels)
        if "reward" in stats:
            stats["reward"] *= self.reward_factor
        if spec.state is not None:
            labels["state"] = moved(spec.state, labels["state"])
        obs, reward = jax.tree.map(moved, spec.obs, row.obs), self.reward_factor * row.reward
        return row.replace(obs=obs, reward=reward, stats=stats, labels=labels)


def _change(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each entry's factor, from 1e-4 to 1e4, and a shift small enough for float32."""
    random = np.random.default_rng(0)
    factor, shift = 10 ** random.uniform(-4, 4, shape), random.uniform(-2, 2, shape)
    return np.asarray(factor, np.float32), np.asarray(shift, np.float32)


def _moved(shape: tuple[int, ...], x: Any) -> Any:
    factor, shift = _change(shape)
    return (x + shift) * factor


def _moved_box(box: Box) -> Box:
    low, high = (_moved(box.shape, bound) for bound in (box.low, box.high))
    return spaces.like(box, box.shape, box.dtype, low, high)


def _is_bounded(space: Space) -> bool:
    return isinstance(space, Box) and bool(np.isfinite([space.low, space.high]).all())


def _action_space(space: Any) -> Space:
    return _moved_box(space) if _is_bounded(space) else space
