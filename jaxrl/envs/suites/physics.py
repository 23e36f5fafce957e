"""Shared code for Brax and MuJoCo Playground, which have a similar `State` and Brax's wrappers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from brax.envs.wrappers import training
from jax import Array

from jaxrl.envs.privileged import for_the_critic
from jaxrl.envs.suites.game import Game, Row, playable, without_wrappers
from jaxrl.envs.wrappers import TaskRepeat
from jaxrl.errors import BadInput
from jaxrl.spaces import Box
from jaxrl.types import Env, PyTree

_LOOPING = training.AutoResetWrapper, training.EpisodeWrapper, training.EvalWrapper


class Physics(Game):
    def __init__(self, env: Any, picture: Callable[[PyTree], np.ndarray]) -> None:
        self.env, self.picture = _unbatched(env), picture
        self.action = Box((env.action_size,), np.float32, -1, 1)

    def observation_spaces(self, obs: PyTree) -> PyTree:
        self.constants = for_the_critic(obs)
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


class OneModel:
    """One environment that draws each episode's model from a `randomization_fn`'s batch."""

    def __init__(self, batch: Any) -> None:
        self.batch, self.action_size = batch, batch.action_size
        self.models = vars(batch).get("_mjx_model_v", vars(batch).get("_sys_v"))

    def reset(self, key: Array) -> Any:
        key, model_key = jax.random.split(key)
        count = len(jax.vmap(lambda _: np.zeros(()), (self.batch._in_axes,))(self.models))
        index = jax.random.randint(model_key, (), 0, count)
        with self._model(index) as env:
            state = env.reset(key)
        return state.replace(info=state.info | {"model_index": index})

    def step(self, state: Any, action: Array) -> Any:
        with self._model(state.info["model_index"]) as env:
            return env.step(state, action)

    def _model(self, index: Array) -> Any:
        def pick(axis: int | None, arrays: PyTree) -> PyTree:
            if axis is None:
                return arrays
            return jax.tree.map(lambda x: jax.numpy.take(x, index, axis), arrays)

        model = jax.tree.map(pick, self.batch._in_axes, self.models, is_leaf=lambda x: x is None)
        return self.batch.v_env_fn(model)


def _unbatched(env: Any) -> Any:
    if "_in_axes" in vars(env):
        return OneModel(env)
    if hasattr(env, "_in_axes"):  # wrappers pass attributes on
        raise BadInput(
            f"{type(env).__name__} wraps the batch that randomization_fn makes, but jaxrl steps "
            "one environment at a time. Leave that wrapper out."
        )
    return env


def unwrapped(env: Any, length: int, repeat: int, *others: type) -> tuple[Any, int, int]:
    """Removes the wrappers whose work the training loop does.

    It returns the environment, its episode length and its action repeat.
    """
    env, removed = without_wrappers(env, "env", (*_LOOPING, training.VmapWrapper, *others))
    for wrapper in removed:
        if isinstance(wrapper, training.EpisodeWrapper):
            length, repeat = wrapper.episode_length, wrapper.action_repeat
    return env, length, repeat


def episodic(game: Physics, length: int, repeat: int) -> Env:
    """Adds the time limit and action repeat. `length` counts the simulator's steps, as in Brax."""
    env = playable(game, length)
    return TaskRepeat(env, repeat) if repeat > 1 else env
