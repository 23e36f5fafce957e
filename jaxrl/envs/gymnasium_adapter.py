"""Gymnasium environments as jaxrl environments, through its vector API."""

import functools
import importlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import load_env_creator

from jaxrl.envs.foreign import (
    OPTION_ERRORS,
    convert_action_space,
    convert_space,
    find_id,
    first_values,
    from_zero,
    plain_settings,
    split_mask,
    start_constants,
)
from jaxrl.envs.host import HostEnv, Outcome, Pool
from jaxrl.errors import BadInput, unknown
from jaxrl.settings import Setting, opaque
from jaxrl.types import Spec

Factory = Callable[..., gymnasium.Env]
_TIME_LIMIT = Setting("max_episode_steps", int, metadata={"low": 1})


class GymnasiumPool(Pool):
    """Steps its environments in turn, in this process."""

    def __init__(self, factory: Factory, seeds: list[int]) -> None:
        self.envs: Any = gymnasium.vector.SyncVectorEnv([factory] * len(seeds))
        weakref.finalize(self, self.envs.close)
        if len({id(env.unwrapped) for env in self.envs.envs}) < len(seeds):
            raise BadInput("The factory returns one environment again and again. Make a new one.")
        self.first_obs = jax.tree.leaves(first_values(self.envs.single_observation_space))
        self.first_action = first_values(self.envs.single_action_space)
        obs: Any = self.envs.reset(seed=list(seeds))[0]
        super().__init__(Outcome.start(from_zero(obs, self.first_obs), {}, len(seeds)))

    def step(self, actions: np.ndarray) -> Outcome:
        space = self.envs.single_action_space
        if isinstance(space, gymnasium.spaces.Tuple):
            given: Any = tuple((actions + self.first_action).T)
        else:
            given = (actions + self.first_action).astype(space.dtype)
        obs, reward, terminated, truncated, _ = self.envs.step(given)
        return Outcome(from_zero(obs, self.first_obs), reward, terminated, truncated, {})

    def close(self) -> None:
        self.envs.close()
        self.envs.envs.clear()

    def render(self) -> np.ndarray:
        env = self.envs.envs[0]
        if env.render_mode != "rgb_array":
            raise BadInput(
                f"{type(env.unwrapped).__name__} cannot be drawn. "
                'Make it with render_mode="rgb_array".'
            )
        try:
            return np.asarray(env.render(), np.uint8)
        except gymnasium.error.DependencyNotInstalled as error:
            raise BadInput(f"Gymnasium cannot draw: {error}") from None


class GymnasiumEnv(HostEnv):
    """Copies of what a factory makes."""

    factory: Factory = opaque()

    @property
    def eval_episodes(self) -> int:
        return 32

    def open(self, seeds: list[int]) -> Pool:
        return GymnasiumPool(self.factory, seeds)


def from_gymnasium(sample: Any, factory: Factory | None) -> GymnasiumEnv:
    """Adapts a factory, given one environment that it made."""
    if factory is None or isinstance(sample, gymnasium.vector.VectorEnv):
        raise BadInput(
            "jaxrl makes its own copies of a Gymnasium environment. Pass a function that returns "
            "a single one, such as lambda: gymnasium.make(ID)."
        )
    sample.close()
    obs, mask = split_mask(convert_space(sample.observation_space))
    action = convert_action_space(sample.action_space)
    constants = start_constants(sample.observation_space, sample.action_space)
    return GymnasiumEnv(Spec(obs, action, mask is not None, constants=constants), factory)


def make_gymnasium(name: str, options: dict[str, Any]) -> GymnasiumEnv:
    """A registered environment. `options` are its constructor's, and `max_episode_steps`."""
    try:
        registered = _find(name)
        creator: Any = registered.entry_point
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
        arguments = _arguments(creator, options)
        if "rgb_array" in getattr(creator, "metadata", {}).get("render_modes", ()):
            arguments.setdefault("render_mode", "rgb_array")
        factory = functools.partial(gymnasium.make, registered, **arguments)
        sample = factory()
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise BadInput(f"Gymnasium cannot make {name}: {error}") from error
    except OPTION_ERRORS as error:
        if isinstance(error, BadInput) or not options or ":" in name:  # the user's own code
            raise
        raise BadInput(f"{name} does not work with {options}: {error!r}") from error
    return from_gymnasium(sample, factory)


def _find(name: str) -> Any:
    """The registration of ID, or of module:ID. Without a version, it is the latest."""
    module, _, task = name.rpartition(":")
    if module:
        importlib.import_module(module)
    return gymnasium.registry[find_id("Gymnasium", task, gymnasium.registry, "gymnasium.registry")]


def _arguments(creator: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Checks the options' names, and the types of those that have a plain default."""
    parameters = inspect.signature(creator).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
    takes_any = len(defaults) < len(parameters)
    typed = {**plain_settings(defaults, {}), _TIME_LIMIT.name: _TIME_LIMIT}
    for name in options:
        if name not in {**defaults, **typed} and (name == "id" or not takes_any):
            raise unknown("environment option", name, {**defaults, **typed})
    return {name: typed[name].parse(x) if name in typed else x for name, x in options.items()}
