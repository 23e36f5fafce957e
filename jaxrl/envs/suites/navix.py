"""The adapter for Navix."""

from typing import Any

import jax
import navix
import numpy as np
from jax import Array
from navix import observations
from navix.rendering.cache import RenderingCache

from jaxrl.envs.options import blaming, find_id, parse_options
from jaxrl.envs.suites.game import Game, Row, no_options, playable
from jaxrl.errors import unknown
from jaxrl.spaces import Discrete, MultiDiscrete
from jaxrl.types import Env, PyTree

_SYMBOL = (11, 6, 4)  # the kinds of entity, the colours, and a door's states or the directions
# How many values each cell has in the observations that are codes.
_CODES: dict[Any, Any] = {
    observations.symbolic: _SYMBOL,
    observations.symbolic_first_person: _SYMBOL,
    observations.categorical: _SYMBOL[0],
    observations.categorical_first_person: _SYMBOL[0],
}
_VIEWS = {
    view.__name__: view for view in (*_CODES, observations.rgb, observations.rgb_first_person)
}


class Navix(Game):
    def __init__(self, env: Any) -> None:
        self.env, self.action = env, Discrete(len(env.action_set))
        self.codes = _CODES.get(env.observation_fn)

    def observation_spaces(self, obs: PyTree) -> PyTree:
        if self.codes is None:
            return super().observation_spaces(obs)
        sizes: Any = np.broadcast_to(self.codes, obs.shape)
        return MultiDiscrete(sizes)

    def start(self, key: Array) -> tuple[PyTree, Row]:
        now = self.env.reset(key)
        if self.codes is not None:  # the background's pixels are most of a state
            now = now.replace(state=now.state.replace(cache=None))
        return now, Row(now.observation)

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, Row]:
        now = self.env._step(state, action)  # `step` would also compute a reset
        stats = {"success": now.is_termination() & (now.reward > 0)}
        return now, Row(
            now.observation, now.reward, now.is_termination(), now.is_done(), None, stats
        )

    def draw(self, state: PyTree) -> np.ndarray:
        return np.asarray(_picture(state.state)).repeat(4, 0).repeat(4, 1)


def find(name: str) -> str:
    return find_id("Navix", name, navix.registry(), "navix.registry()")


def defaults(name: str) -> dict[str, Any]:
    return {"max_steps": 100, "observation_fn": "symbolic", "penality_coeff": 0.0}


def make(name: str, options: dict[str, Any]) -> Env:
    parsed = parse_options(defaults(name) | {"observation_fn": None}, options)
    if not callable(view := parsed.get("observation_fn", observations.symbolic)):
        if str(view) not in _VIEWS:
            raise unknown("observation_fn", str(view), _VIEWS)
        parsed["observation_fn"] = _VIEWS[view]
    with blaming(name, options):
        return adapt(navix.make(name, **parsed), {})


def adapt(env: Any, options: dict[str, Any], factory: Any = None) -> Env:
    no_options(options)
    return playable(Navix(env))


@jax.jit
def _picture(state: PyTree) -> Array:
    return observations.rgb(state.replace(cache=RenderingCache.init(state.grid)))
