"""The adapter for XLand-MiniGrid."""

import dataclasses
from typing import Any

import jax
import numpy as np
import xminigrid
from jax import Array
from xminigrid import registration, wrappers
from xminigrid.core.constants import NUM_COLORS, NUM_TILES

from jaxrl.envs.options import blaming, find_id, parse_options
from jaxrl.envs.suites.game import Game, Row, boxes, playable, without_wrappers
from jaxrl.errors import BadInput, unknown
from jaxrl.spaces import Discrete, MultiDiscrete
from jaxrl.types import Env, PyTree

_RESETTING = wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper


class XMiniGrid(Game):
    """With a `benchmark`, each episode draws its own rules and goal."""

    def __init__(self, env: Any, params: Any, benchmark: Any) -> None:
        self.env, self.params, self.benchmark = env, params, benchmark
        self.action = Discrete(env.num_actions(params))

    def observation_spaces(self, obs: PyTree) -> PyTree:
        if isinstance(obs, dict):
            return boxes(obs) | {"img": self.observation_spaces(obs["img"])}
        if obs.shape[-1] != 2:  # pixels
            return boxes(obs)
        sizes: Any = np.broadcast_to((NUM_TILES, NUM_COLORS), obs.shape)
        return MultiDiscrete(sizes)

    def start(self, key: Array) -> tuple[PyTree, Row]:
        params = self.params
        if self.benchmark is not None:
            key, rules_key = jax.random.split(key)
            params = params.replace(ruleset=self.benchmark.sample_ruleset(rules_key))
        now = self.env.reset(params, key)
        return now, Row(now.observation)

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, Row]:
        now = self.env.step(self.params, state, action)
        ended = now.discount == 0
        stats = {"success": ended & (now.reward > 0)}  # a wrong choice ends a Memory task too
        return now, Row(now.observation, now.reward, ended, now.last(), stats=stats)

    def draw(self, state: PyTree) -> np.ndarray:
        return self.env.render(self.params.replace(render_mode="rgb_array"), state)


def find(name: str) -> str:
    ids = xminigrid.registered_environments()
    return find_id("XLand-MiniGrid", name, ids, "xminigrid.registered_environments()")


def defaults(name: str) -> dict[str, Any]:
    return _options(xminigrid.make(name)[1])


def make(name: str, options: dict[str, Any]) -> Env:
    with blaming(name, options):
        env, parsed = xminigrid.make(name)[0], parse_options(defaults(name), options)
        sizes = {side: parsed[side] for side in ("height", "width") if side in parsed}
        # The step limit follows the size.
        params = env.default_params(**registration._REGISTRY[name].kwargs | sizes)
        return adapt((env, params), options)


def adapt(source: Any, options: dict[str, Any], factory: Any = None) -> Env:
    env, params = source if isinstance(source, tuple) else (source, source.default_params())
    changes = parse_options(_options(params), options)
    name, benchmark = changes.pop("benchmark", None), None
    params, known = params.replace(**changes), xminigrid.registered_benchmarks()
    if name is not None:
        if name not in known:
            raise unknown("benchmark", str(name), known)
        benchmark = xminigrid.load_benchmark(name)
    elif hasattr(params, "ruleset") and not np.any(params.ruleset.goal):
        raise BadInput(
            "This environment has no goal until it has rules. Give the option benchmark, one of "
            f"{', '.join(known)}, or from Python a ruleset."
        )
    return playable(XMiniGrid(without_wrappers(env, "_env", _RESETTING)[0], params, benchmark))


def _options(params: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(params) if field.name != "render_mode"]
    return {name: getattr(params, name) for name in names} | (
        {"benchmark": None} if "ruleset" in names else {}
    )
