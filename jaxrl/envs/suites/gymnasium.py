"""The adapter for Gymnasium."""

import contextlib
import copy
import functools
import importlib
import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from jaxrl.envs.actions import Actions, flat_mask
from jaxrl.envs.foreign import start_constants
from jaxrl.envs.host import Outcome
from jaxrl.envs.options import arguments_of, blaming, find_id, parse_options
from jaxrl.envs.simulators import (
    LATE_MASK,
    Factory,
    InfoStats,
    Observations,
    PythonEnv,
    Rules,
    some_action,
)
from jaxrl.errors import BadInput
from jaxrl.settings import parse_values
from jaxrl.types import Spec

# The wrappers that keep running statistics, and the agent settings that replace them.
_RUNNING: dict[Any, str] = {
    gymnasium.wrappers.NormalizeObservation: "normalize_observations",
    gymnasium.wrappers.NormalizeReward: "normalize_rewards",
}


class Solo(Rules):
    """The rules for a single-agent environment.

    It takes one step in a sample environment, to find out whether there are action masks and what
    `info` holds.
    """

    def __init__(self, sample: gymnasium.Env) -> None:
        self.observations = Observations(sample.observation_space)
        self.asks = sample.has_wrapper_attr("action_masks")
        obs, first = sample.reset(seed=0)
        mask = copy.deepcopy(self._mask(sample, obs, first))
        action = some_action(Actions.of(sample.action_space, mask), mask)
        obs, *_, info = sample.step(action)
        mask = self._mask(sample, obs, info) if mask is None else mask
        self.actions, self.masked = Actions.of(sample.action_space, mask), mask is not None
        self.figures = InfoStats([first, info])

    def reset(self, env: gymnasium.Env, seed: int | None) -> Outcome:
        obs, info = env.reset(seed=seed)
        return self._row(env, obs, 0.0, False, False, info)

    def step(self, env: gymnasium.Env, action: np.ndarray) -> tuple[Outcome, bool]:
        row = self._row(env, *env.step(self.actions.decode(np.asarray(action), np)))
        return row, bool(row.terminated or row.truncated)

    def _mask(self, env: gymnasium.Env, obs: Any, info: dict[str, Any]) -> Any:
        mask = self.observations.mask(obs, info)
        if mask is None and self.asks:
            return mask() if callable(mask := env.get_wrapper_attr("action_masks")) else mask
        return mask

    def _row(self, env: gymnasium.Env, obs: Any, *others: Any) -> Outcome:
        *scalars, info = others
        if any(np.size(x) != 1 for x in scalars):
            raise BadInput(
                f"step gave the reward and flags {scalars}, but each must be one number. "
                "For several agents use PettingZoo; for several objectives, add the rewards up."
            )
        reward, terminated, truncated = (np.asarray(x).item() for x in scalars)
        given = {"figures": self.figures.read(info, last=terminated or truncated)}
        mask = self._mask(env, obs, info)
        if self.masked:
            everything = np.ones(sum(self.actions.sizes), bool)
            given["mask"] = everything if mask is None else flat_mask(mask, np)
        elif mask is not None:
            raise BadInput(LATE_MASK)
        seen = self.observations.read(obs)
        return Outcome(seen, np.float32(reward), bool(terminated), bool(truncated), given)


class LastingSuccess(gymnasium.Wrapper):
    """Success at any step of an episode counts, as Meta-World's authors score it."""

    success = 0.0

    def reset(self, **arguments: Any) -> Any:
        self.success = 0.0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        *others, info = self.env.step(action)
        self.success = max(self.success, info.get("success", 0.0))
        return *others, info | {"success": self.success}


def find(name: str) -> str:
    """Resolves ID or module:ID. An id without a version gives the latest version."""
    module, colon, task = name.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
    except ImportError as error:
        raise BadInput(f"Gymnasium cannot make {name}: {error}") from error
    return module + colon + find_id("Gymnasium", task, gymnasium.registry, "gymnasium.registry")


def maker(name: str) -> Any:
    return _registration(name)[1]


def defaults(name: str) -> dict[str, Any]:
    registered, creator = _registration(name)
    own = {option: x for option, x in arguments_of(creator).items() if option != "render_mode"}
    return own | registered.kwargs | {"max_episode_steps": registered.max_episode_steps}


def make(name: str, options: dict[str, Any]) -> PythonEnv:
    """Makes an environment. `options` are its constructor's arguments and `max_episode_steps`."""
    try:
        registered, creator = _registration(name)
        parameters = inspect.signature(creator).parameters.values()
        known = {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
        if len(known) < len(parameters):  # it accepts any keyword argument
            known = dict.fromkeys(options.keys() - {"id"}) | known
        arguments = parse_options(known | {"max_episode_steps": None}, options)
        factory = functools.partial(gymnasium.make, registered, **arguments)
        with blaming(name, {} if ":" in name else options):  # module:ID is the user's own code
            env = adapt(factory(), {}, factory)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise BadInput(f"Gymnasium cannot make {name}: {error}") from error
    if "rgb_array" in getattr(creator, "metadata", {}).get("render_modes", ()):
        drawing = functools.partial(factory, **{"render_mode": "rgb_array"} | arguments)
        return env.replace(drawing_factory=drawing)
    return env


def adapt(sample: Any, options: dict[str, Any], factory: Factory | None = None) -> PythonEnv:
    """Adapts a factory, given one environment that it made."""
    parse_values({}, options, "environment option")
    if factory is None or isinstance(sample, gymnasium.vector.VectorEnv):
        raise BadInput(
            "jaxrl makes its own copies of a Gymnasium environment. Pass a function that returns "
            "a single one, such as lambda: gymnasium.make(ID)."
        )
    with contextlib.closing(sample):
        _check_wrappers(sample)
        rules = Solo(sample)
    constants = {"actions": rules.actions, **start_constants(sample.observation_space)}
    spec = Spec(rules.observations.spaces, rules.actions.space, rules.masked, constants=constants)
    if any(cls.__module__.startswith("metaworld.") for cls in type(sample.unwrapped).__mro__):
        return PythonEnv(spec, lambda: LastingSuccess(factory()), rules)
    return PythonEnv(spec, factory, rules)


def _check_wrappers(env: Any) -> None:
    while isinstance(env, gymnasium.Wrapper):
        for kind, setting in _RUNNING.items():
            if isinstance(env, kind) and env.update_running_mean:
                raise BadInput(
                    f"{kind.__name__} starts new statistics in each copy of the environment, so an "
                    f"evaluation would not score what was trained. Remove it, and use {setting}, "
                    "whose statistics are saved with the agent."
                )
        env = env.env


def _registration(name: str) -> tuple[Any, Any]:
    registered = gymnasium.registry[name.rpartition(":")[2]]
    creator = registered.entry_point
    return registered, load_env_creator(creator) if isinstance(creator, str) else creator
