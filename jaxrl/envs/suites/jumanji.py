"""The adapter for Jumanji.

In a multi-agent game, one policy controls all the agents and receives their summed reward.
"""

import warnings
from typing import Any

import jax.numpy as jnp
import jumanji
import numpy as np
from jax import Array
from jumanji import registration, specs, wrappers
from jumanji.viewer import MatplotlibViewer

from jaxrl.envs.actions import Actions, flat_mask
from jaxrl.envs.foreign import arranged, split_mask
from jaxrl.envs.options import arguments_of, blaming, find_id, parse_options
from jaxrl.envs.suites import game
from jaxrl.envs.suites.game import Row, with_attributes
from jaxrl.errors import BadInput
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.types import Env, PyTree

_LOOPING = wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper


class Jumanji(game.Game):
    def __init__(self, env: Any) -> None:
        self.env, self.entries = env, _entries(env.observation_spec)
        space, mask = _space(env.action_spec), split_mask(self.entries)[1]
        if type(env.unwrapped).__name__ == "MultiCVRP":  # it declares one customer too many
            space = MultiDiscrete((mask.shape[1],) * mask.shape[0])
        self.actions = Actions.of(space, mask)
        self.action, self.constants = self.actions.space, {"actions": self.actions}

    def start(self, key: Array) -> tuple[PyTree, Row]:
        state, now = self.env.reset(key)
        return state, self._row(now)

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, Row]:
        own = jnp.asarray(self.actions.for_jax(action), self.env.action_spec.dtype)
        state, now = self.env.step(state, own)
        return state, self._row(now)

    def draw(self, state: PyTree) -> np.ndarray:
        viewers = [x for x in vars(self.env.unwrapped).values() if isinstance(x, MatplotlibViewer)]
        if not viewers:
            raise BadInput(
                f"{type(self.env.unwrapped).__name__} has no viewer, so it has no video."
            )
        viewer = with_attributes(viewers[0], figure_size=(5, 5))
        viewer._display = viewer._display_rgb_array  # it was made to open a window
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is non-interactive")
            return viewer.render(state)

    def _row(self, now: Any) -> Row:
        obs, mask = split_mask(arranged(self.entries, now.observation))
        mask = None if mask is None else flat_mask(mask, jnp)
        stats = {"success" if k == "solved" else k: x for k, x in game.scalars(now.extras).items()}
        terminated = now.last() & (now.discount == 0).all()
        return Row(obs, now.reward.sum(), terminated, now.last(), mask, stats)


def find(name: str) -> str:
    ids = jumanji.registered_environments()
    return find_id("Jumanji", name, ids, "jumanji.registered_environments()")


def maker(name: str) -> Any:
    return registration.load(registration._REGISTRY[name].entry_point)


def defaults(name: str) -> dict[str, Any]:
    found = arguments_of(maker(name)) | registration._REGISTRY[name].kwargs
    return _renamed(found, "time_limit", "max_steps")  # every jaxrl environment has a `time_limit`


def make(name: str, options: dict[str, Any]) -> Env:
    arguments = _renamed(parse_options(defaults(name), options), "max_steps", "time_limit")
    with blaming(name, options):
        return adapt(jumanji.make(name, **arguments), {})


def adapt(env: Any, options: dict[str, Any], factory: Any = None) -> Env:
    game.no_options(options)
    env = game.without_wrappers(env, "_env", _LOOPING)[0]
    limit = vars(env.unwrapped).get("time_limit")
    # Most games report their time limit as termination. So the game's own limit is raised by one
    # step, and jaxrl truncates the episode instead.
    # Its reward uses the limit.
    if limit is None or type(env.unwrapped).__name__ == "SearchAndRescue":
        return game.playable(Jumanji(env))
    return game.playable(Jumanji(_with_limit(env, limit + 1)), limit)


def _renamed(options: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new if name == old else name: value for name, value in options.items()}


def _with_limit(env: Any, limit: int) -> Any:
    if "_env" in vars(env):
        return with_attributes(env, _env=_with_limit(env._env, limit))
    return with_attributes(env, time_limit=limit)


def _entries(spec: Any) -> Any:
    """Returns the specs of the arrays as nested dicts."""
    if isinstance(spec, specs.Array):
        return spec
    return {name: _entries(part) for name, part in spec._specs.items()}


def _space(spec: Any) -> Any:
    if isinstance(spec, specs.DiscreteArray):
        return Discrete(int(spec.num_values))
    if isinstance(spec, specs.MultiDiscreteArray):
        return MultiDiscrete(np.asarray(spec.num_values).tolist())
    return Box(spec.shape, spec.dtype, spec.minimum, spec.maximum)
