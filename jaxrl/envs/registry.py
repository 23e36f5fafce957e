"""`make_env`: from a name, a factory or another library's environment to one of ours."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.envs.envpool_adapter import envpool_aliases, make_envpool
from jaxrl.envs.gymnax_adapter import NEEDS_DOWNLOAD, from_gymnax, gymnax_names, make_gymnax
from jaxrl.envs.tasks import TASKS
from jaxrl.envs.wrappers import Wrapping
from jaxrl.errors import BadInput, unknown
from jaxrl.importing import import_named
from jaxrl.settings import check_settings, parse_values, settings_of
from jaxrl.types import Env

# Tasks whose time limit is part of the game.
_TERMINAL_LIMITS = ("Freeway-MinAtar",)
# Tasks that gymnax, envpool and Gymnasium all have, so that one preset serves the three.
_CLASSIC_CONTROL = (
    "Acrobot-v1",
    "CartPole-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
)


def make_env(source: Any, /, **options: Any) -> Env:
    """Makes an environment.

    Args:
        source: A name from `jaxrl list`, "envpool:ID", "gymnasium:ID", "my_module:factory", a
            factory itself, or what a factory returns: a gymnax environment, an (env, params) pair,
            or a `jaxrl.types.Env`. A factory may also return a Gymnasium environment.
        options: Those of `Wrapping`, such as `frame_stack`, and the environment's own: its
            parameters and constructor arguments, or a factory's arguments. Float options of a JAX
            environment may be traced.
    """
    options = {name.replace("-", "_"): value for name, value in options.items()}
    names = [field.name for field in dataclasses.fields(Wrapping)]  # type: ignore[arg-type]
    wrapping = _configured(Wrapping(), {k: options.pop(k) for k in names if k in options})
    if isinstance(source, str) and source in _TERMINAL_LIMITS and wrapping.terminal_limit is None:
        wrapping = wrapping.replace(terminal_limit=True)
    env = _named(source, options) if isinstance(source, str) else _adapted(source, options)
    check_settings(env)
    return wrapping.wrap(env)


def env_names() -> list[str]:
    """The names that need no prefix."""
    return [*gymnax_names(), *TASKS]


def aliases(name: str) -> list[str]:
    """The names by which presets may refer to an environment, its own first."""
    library, _, task = name.partition(":")
    names = [name, *envpool_aliases(task)] if library == "envpool" else [name]
    if library in ("envpool", "gymnasium"):
        names += [same for same in _CLASSIC_CONTROL if task in (same, same.partition("-")[0])]
    return names


def names_code(name: str) -> bool:
    """Whether making this environment imports a module that the name chooses."""
    library, colon, task = name.partition(":")
    if library == "gymnasium":
        return ":" in task  # Gymnasium's own "module:ID"
    return bool(colon) and library != "envpool"


def _named(name: str, options: dict[str, Any]) -> Env:
    if name in TASKS:
        return _configured(TASKS[name], options)
    if name.startswith("envpool:"):
        return make_envpool(name.removeprefix("envpool:"), options)
    if name.startswith("gymnasium:"):
        from jaxrl.envs.gymnasium_adapter import make_gymnasium

        return make_gymnasium(name.removeprefix("gymnasium:"), options)
    if ":" in name:
        return _adapted(import_named(name, "factory"), options)
    if name == NEEDS_DOWNLOAD:
        raise BadInput(f"{name} downloads data. Make it yourself, and pass my_module:factory.")
    if name not in env_names():
        error = unknown("environment", name, env_names())
        raise BadInput(f"{error} For another library's, write gymnasium:{name} or envpool:{name}.")
    return make_gymnax(name, options)


def _adapted(source: Any, options: dict[str, Any]) -> Env:
    factory = None
    if isinstance(source, type) or (callable(source) and not hasattr(source, "step")):
        factory, options = _bound(source, options)
        source = factory()
    if isinstance(source, Env):
        return _configured(source, options)
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium and isinstance(source, gymnasium.Env | gymnasium.vector.VectorEnv):
        from jaxrl.envs.gymnasium_adapter import from_gymnasium

        parse_values({}, options, "environment option")
        return from_gymnasium(source, factory)
    env, params = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    if not all(hasattr(env, name) for name in ("reset", "step", "default_params")):
        raise BadInput(
            f"{type(source).__name__} is not an environment. A factory must return a gymnax "
            "or Gymnasium environment, an (env, params) pair, or a jaxrl.types.Env."
        )
    return from_gymnax(env, params, options)


def _bound(factory: Callable[..., Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """The factory with the options that it takes filled in, and the other options."""
    signature = inspect.signature(factory)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    taken = {k: v for k, v in options.items() if takes_any or k in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise BadInput(f"The factory is {error}. Pass it as an environment option.") from None
    return functools.partial(factory, **taken), {k: v for k, v in options.items() if k not in taken}


def _configured(settings: Any, options: dict[str, Any]) -> Any:
    """`settings` with the options applied. Functions and tracers pass as they are."""
    fields = {field.name for field in dataclasses.fields(settings)}
    as_given = {
        name: value
        for name, value in options.items()
        if name in fields and (callable(value) or isinstance(value, jax.core.Tracer))
    }
    plain = {name: value for name, value in options.items() if name not in as_given}
    parsed = parse_values(settings_of(type(settings)), plain, "environment option")
    return settings.replace(**parsed, **as_given)
