"""The adapter for Craftax, which uses gymnax's older interface."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from jax import Array
from jax.typing import ArrayLike

from jaxrl.envs.options import find_id
from jaxrl.envs.suites.crafter import crafter_score
from jaxrl.envs.suites.gymnax import GymnaxEnv, from_gymnax, parameter_values
from jaxrl.types import PyTree, TimeStep

_IDS = [f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")]
_TILE = 16  # pixels


class CraftaxEnv(GymnaxEnv):
    """Reports the number of "achievements", and the fraction of episodes that reach each one."""

    def reset(self, key: Array, progress: ArrayLike) -> tuple[PyTree, TimeStep]:
        state, row = super().reset(key, progress)
        return state, row.replace(stats=self._achieved(state))

    def step(
        self, state: PyTree, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[PyTree, TimeStep]:
        state, row = super().step(state, action, key, progress)
        # With the clock set to 0, `is_terminal` tells a death on the last step from the time limit.
        died = self.env.is_terminal(state.replace(timestep=0), self.params)
        return state, row.replace(terminated=row.last & died, stats=self._achieved(state))

    def render(self, state: PyTree, extras: PyTree = None) -> np.ndarray:
        return np.asarray(_renderer(_game(state))(state)).astype(np.uint8)

    def _achieved(self, state: PyTree) -> dict[str, Array]:
        done = jnp.float32(state.achievements)
        kinds = importlib.import_module(f"{_game(state)}.constants").Achievement
        each = {f"achieved_{kind.name.lower()}": done[kind.value] for kind in kinds}
        return {"achievements": done.sum(), **each}


def find(name: str) -> str:
    return find_id("Craftax", name.replace("-AutoReset", ""), _IDS, "Craftax's README")


def defaults(name: str) -> dict[str, Any]:
    return parameter_values(_construct(name).default_params)


def make(name: str, options: dict[str, Any]) -> CraftaxEnv:
    return adapt(_construct(name), options)


def adapt(source: Any, options: dict[str, Any], factory: Any = None) -> CraftaxEnv:
    env, params = source if isinstance(source, tuple) else (source, None)
    plain: Any = from_gymnax(env, params, options)
    if type(plain.params).__module__.startswith("craftax.craftax_classic."):
        constants = plain.spec.constants | {"score": crafter_score}
        plain = plain.replace(described=dataclasses.replace(plain.spec, constants=constants))
    return CraftaxEnv(*(getattr(plain, field.name) for field in dataclasses.fields(plain)))


@functools.cache
def _construct(name: str) -> Any:
    with jax.ensure_compile_time_eval():
        return make_craftax_env_from_name(name, auto_reset=False)


def _game(state: PyTree) -> str:
    """Returns the name of the package of the classic game or of the full one."""
    return ".".join(type(state).__module__.split(".")[:2])


@functools.cache
def _renderer(game: str) -> Callable[..., Array]:
    return jax.jit(importlib.import_module(f"{game}.renderer").make_craftax_pixel_renderer(_TILE))
