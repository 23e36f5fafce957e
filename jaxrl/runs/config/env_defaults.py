"""Records the default options of an environment, which a library's update may change."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxrl.envs.options import arguments_of
from jaxrl.envs.registry import make_env
from jaxrl.envs.suites import suite_named
from jaxrl.envs.suites.envpool import EnvpoolEnv
from jaxrl.envs.suites.gymnax import GymnaxEnv, parameter_values
from jaxrl.envs.wrappers import EnvWrapper
from jaxrl.envs.wrapping import Wrapping
from jaxrl.errors import warn
from jaxrl.importing import import_named
from jaxrl.runs.config.naming import made_of
from jaxrl.settings import settings_of
from jaxrl.types import Env


def env_defaults(source: Any, made: Env, chosen: Collection[str]) -> dict[str, Any]:
    """Returns every option except the `chosen` ones.

    Defaults in a user's own code are left out, because one may be a secret.
    """
    if _is_registered(source):
        found = _declared(source) if _is_published(source) else {}
    else:
        found = _options_made(source, _unwrapped(made))
    if not isinstance(source, str):
        found["made_of"] = made_of(source if isinstance(source, Env) else _unwrapped(made))
    return {name: value for name, value in found.items() if name not in chosen}


def former_defaults(name: str, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the recorded defaults that have since changed, and so must be passed as options."""
    today = _declared(name) if recorded else {}
    for key in recorded.keys() - today.keys() if _is_registered(name) else ():
        warn(
            f"{name} has no option {key}, which the config's [env_defaults] lists. Leaving it out."
        )
    # Values are also compared as text, so that 8.0 equals "8.0" and NaN equals itself.
    changed = {
        key: value
        for key, value in recorded.items()
        if key in today and value != today[key] and str(value) != str(today[key])
    }
    for key, value in changed.items():
        warn(f"The default of {key} in {name} is {today[key]}. Keeping the config's {value}.")
    return changed


def _options_made(source: Any, env: Env) -> dict[str, Any]:
    """Returns all options of a library's environment.

    For a user's own environment, it returns only the options that were passed to the object.
    """
    found, holder = _options_of(env), env.params if isinstance(env, GymnaxEnv) else env
    if type(holder).__module__.startswith(("jaxrl.", "gymnax.", "craftax.")):
        return found
    if isinstance(source, str) or callable(source):  # a factory may pass its own defaults on
        return {}
    if isinstance(env, GymnaxEnv):
        usual = parameter_values(env.env.default_params)
    else:
        usual = {name: setting.default for name, setting in settings_of(type(env)).items()}
    return {name: value for name, value in found.items() if value != _written(usual.get(name))}


def _is_published(source: str) -> bool:
    """Returns whether the task comes with jaxrl or a suite, and was not registered by a user."""
    if (suite := suite_named(source)) is None or not hasattr(adapter := suite.adapter(), "maker"):
        return True
    maker = adapter.maker(adapter.find(source.partition(":")[2]))
    return getattr(maker, "__module__", "").partition(".")[0] in (suite.package, "mpe2")


def _is_registered(source: Any) -> bool:
    return isinstance(source, str) and (":" not in source or suite_named(source) is not None)


def _declared(source: Any) -> dict[str, Any]:
    """Returns the defaults that no other option affects, without calling a user's factory."""
    if not _is_registered(source):
        factory = import_named(source, "factory") if isinstance(source, str) else source
        return _plain(arguments_of(factory)) if callable(factory) else {}
    if suite := suite_named(source):
        adapter = suite.adapter()
        return _plain(adapter.defaults(adapter.find(source.partition(":")[2])))
    env = _unwrapped(make_env(source))
    arguments = arguments_of(type(env.env)) if isinstance(env, GymnaxEnv) else {}
    return _options_of(env) | _plain(arguments)


def _options_of(env: Env) -> dict[str, Any]:
    if isinstance(env, GymnaxEnv):
        return _plain(parameter_values(env.params))
    if isinstance(env, EnvpoolEnv):
        return _plain(env.options)
    return _plain({name: getattr(env, name) for name in settings_of(type(env))})


def _unwrapped(env: Env) -> Env:
    return _unwrapped(env.env) if isinstance(env, EnvWrapper) else env


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that a config file can hold, in their written form.

    The wrappers' options are left out, because a config holds them as settings.
    """
    written = {
        name: _written(x) for name, x in options.items() if name not in settings_of(Wrapping)
    }
    return {name: value for name, value in written.items() if value is not None}


def _written(value: Any) -> Any:
    if getattr(value, "shape", None) == ():
        return np.asarray(value).item()
    if isinstance(value, list | tuple):
        items = [_written(item) for item in value]
        return None if None in items else items
    return "none" if value is None else value if type(value) in (bool, int, float, str) else None
