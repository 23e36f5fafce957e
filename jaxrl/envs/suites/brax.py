"""The adapter for Brax."""

import warnings
from typing import Any

from brax import envs

from jaxrl.envs.options import arguments_of, blaming, find_id, parse_options
from jaxrl.envs.suites.physics import Physics, episodic, unwrapped
from jaxrl.types import Env

_LIMIT = {"episode_length": 1000}  # as in `brax.envs.create`


def find(name: str) -> str:
    return find_id("Brax", name, envs._envs, "brax.envs._envs")


def maker(name: str) -> Any:
    return envs._envs[name]


def defaults(name: str) -> dict[str, Any]:
    # Each task chooses its own n_frames, whatever the default of their base class.
    own = arguments_of(maker(name)) | {"n_frames": None}
    return {option: x for option, x in own.items() if option != "sys"} | _LIMIT


def make(name: str, options: dict[str, Any]) -> Env:
    parsed = parse_options(defaults(name), options)
    limit = {option: parsed.pop(option) for option in _LIMIT if option in parsed}
    if parsed.get("n_frames", 0) is None:
        del parsed["n_frames"]
    with blaming(name, options), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System.*not actively being maintained")
        return adapt(envs.get_environment(name, **parsed), limit)


def adapt(env: Any, options: dict[str, Any], factory: Any = None) -> Env:
    env, length, repeat = unwrapped(env, _LIMIT["episode_length"], 1)
    length = parse_options(_LIMIT, options).get("episode_length", length)
    return episodic(Physics(env, lambda state: env.render(state.pipeline_state)), length, repeat)
