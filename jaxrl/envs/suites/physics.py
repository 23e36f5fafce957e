"""What Brax and MuJoCo Playground share: a `State` that holds the row, and Brax's wrappers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from brax.envs.wrappers import training
from jax import Array

from jaxrl.envs.suites.game import Game, Row, playable, without_wrappers
from jaxrl.envs.wrappers import ActionRepeat
from jaxrl.errors import BadInput
from jaxrl.spaces import Box
from jaxrl.types import Env, PyTree

_LOOPING = training.AutoResetWrapper, training.EpisodeWrapper, training.EvalWrapper


class Physics(Game):
    def __init__(self, env: Any, picture: Callable[[PyTree], np.ndarray]) -> None:
        self.env, self.picture = env, picture
        self.action = Box((env.action_size,), np.float32, -1, 1)

    def observation_spaces(self, obs: PyTree) -> PyTree:
        names = obs if isinstance(obs, Mapping) else ()
        if hidden := tuple(name for name in names if name.startswith("privileged")):
            self.constants = {"privileged": hidden}
        return super().observation_spaces(obs)

    def start(self, key: Array) -> tuple[PyTree, Row]:
        state = self.env.reset(key)
        return state, Row(state.obs)

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, Row]:
        state = self.env.step(state, action)
        stats = {name: x for name, x in state.metrics.items() if name == "success"}
        return state, Row(state.obs, state.reward, state.done > 0, state.done > 0, stats=stats)

    def draw(self, state: PyTree) -> np.ndarray:
        import mujoco

        try:
            return self.picture(state)
        except (mujoco.FatalError, AttributeError, ImportError, RuntimeError) as error:
            raise BadInput(
                f"MuJoCo cannot draw here ({error}). With no display, set MUJOCO_GL=egl or osmesa."
            ) from None


def unwrapped(env: Any, length: int, repeat: int, *others: type) -> tuple[Any, int, int]:
    """The environment without what the loop does itself, its episodes' length and action repeat."""
    env, removed = without_wrappers(env, "env", (*_LOOPING, training.VmapWrapper, *others))
    for wrapper in removed:
        if isinstance(wrapper, training.EpisodeWrapper):
            length, repeat = wrapper.episode_length, wrapper.action_repeat
    return env, length, repeat


def episodic(game: Physics, length: int, repeat: int) -> Env:
    """`length` counts the simulator's steps, as in Brax."""
    env = playable(game, length)
    return ActionRepeat(env, repeat) if repeat > 1 else env
