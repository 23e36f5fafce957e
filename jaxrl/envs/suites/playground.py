"""The adapter for MuJoCo Playground, on the JAX backend of MJX."""

from collections.abc import Iterator, Mapping
from typing import Any

from mujoco_playground import registry, wrapper

from jaxrl.envs.options import blaming, find_id, parse_options
from jaxrl.envs.suites.physics import Physics, episodic, unwrapped
from jaxrl.errors import BadInput
from jaxrl.types import Env

# Warp shares buffers among all environments of a batch, so one of them cannot be reset or saved.
_BACKEND = {"impl": "jax"}


def find(name: str) -> str:
    return find_id("Playground", name, registry.ALL_ENVS, "mujoco_playground.registry.ALL_ENVS")


def defaults(name: str) -> dict[str, Any]:
    """Returns the task's configuration, with nested names joined by dots."""
    options = dict(_flattened(registry.get_default_config(name).to_dict()))
    options |= _BACKEND if "impl" in options else {}  # a task without it is on JAX already
    return {option: x for option, x in options.items() if not option.startswith("vision")}


def make(name: str, options: dict[str, Any]) -> Env:
    known = defaults(name)
    parsed = (_BACKEND if "impl" in known else {}) | parse_options(known, options)
    if parsed.get("impl", "jax") != "jax":
        raise BadInput(f"impl is {parsed['impl']}, but only jax works. Leave that option out.")
    with blaming(name, options):
        return adapt(registry.load(name, config_overrides=parsed), {})


def adapt(env: Any, options: dict[str, Any], factory: Any = None) -> Env:
    config = env.unwrapped._config
    given = config.get("episode_length", 1000), config.get("action_repeat", 1)
    env, length, repeat = unwrapped(env, *given, wrapper.BraxAutoResetWrapper)
    length = parse_options({"episode_length": length}, options).get("episode_length", length)
    if env.unwrapped.mjx_model.impl.value != "jax":
        raise BadInput(
            "This environment runs on Warp, but only MJX's JAX backend works. "
            f"Load it with config_overrides={_BACKEND}."
        )
    return episodic(Physics(env, env.render), length, repeat)


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
