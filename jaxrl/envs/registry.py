"""`make_env` makes an environment from a name, a factory or another library's environment."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import json
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxrl.envs.privileged import shown_to_the_actor
from jaxrl.envs.randomized import randomized
from jaxrl.envs.simulators import with_room
from jaxrl.envs.suites import suite_named, suite_of
from jaxrl.envs.suites.gymnax import NEEDS_DOWNLOAD, from_gymnax, gymnax_names, make_gymnax
from jaxrl.envs.tasks import TASKS
from jaxrl.envs.wrapping import Wrapping
from jaxrl.errors import BadInput, unknown
from jaxrl.importing import import_named
from jaxrl.settings import Setting, check_settings, parse_values, settings_of
from jaxrl.types import Env

# In these tasks the time limit is part of the game, so it counts as termination.
_TERMINAL_LIMITS = ("Freeway-MinAtar",)
# gymnax, envpool and Gymnasium all have these tasks, so one preset serves all three versions.
_CLASSIC_CONTROL = (
    "Acrobot-v1",
    "CartPole-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
)
# The keys are the `id` of each environment that still exists.
_recipes: dict[int, tuple[str, dict[str, Any]]] = {}


def make_env(source: Any, /, **options: Any) -> Env:
    """Makes an environment, and applies the wrappers that the options ask for.

    Args:
        source: The environment to make. This can be a name from `jaxrl list`, a "SUITE:ID" such as
            "brax:ant", a factory function, or the name of one as "my_module:factory". It can also
            be anything that a factory may return: an environment of gymnax or of a supported suite,
            an (env, params) pair, or a `jaxrl.types.Env`. Only Gymnasium environments cannot be
            passed as objects, and need a factory instead.
        options: The options of `Wrapping`, such as `frame_stack`, and the environment's own
            options, which are its parameters and constructor arguments, or a factory's arguments.
            The float options of a JAX environment may be traced values. They can also be drawn anew
            for each episode with `randomize`, which maps each option's name to a range (low, high)
            or to a function of a random key. `randomize` may also be a single function of a key
            that returns a dict of values. With `observe_randomized`, the drawn values are added to
            the observation as the entry "privileged". Only the critic sees that entry, and any
            privileged entries that a suite provides, unless you set `actor_sees_privileged`.
    """
    options = {name.replace("-", "_"): value for name, value in options.items()}
    env = _made(source, dict(options))
    if isinstance(source, str) and id(env) not in _recipes:
        with contextlib.suppress(TypeError, ValueError):  # an option that has no form as text
            json.dumps(options)
            _recipes[id(env)] = source, copy.deepcopy(options)
            weakref.finalize(env, _recipes.pop, id(env))
    return env


def recipe_of(env: Env) -> tuple[Any, dict[str, Any]]:
    """Returns the name and the options that `make_env` made this object from.

    If they were not recorded, it returns the object itself and no options.
    """
    return _recipes.get(id(env), (env, {}))


def _made(source: Any, options: dict[str, Any]) -> Env:
    names = [field.name for field in dataclasses.fields(Wrapping)]  # type: ignore[arg-type]
    if not callable(transform := options.get("reward_transform", abs)):
        raise BadInput(
            f"reward_transform is {transform!r}, but must be a function, given from Python. "
            "On the command line, use reward_scale and reward_clip."
        )
    draws = _take_draws(source, options)
    shown, to_actor = (
        Setting(name, bool).parse(options.pop(name, False))
        for name in ("observe_randomized", "actor_sees_privileged")
    )
    wrapping = _configured(Wrapping(), {k: options.pop(k) for k in names if k in options})
    if isinstance(source, str) and source in _TERMINAL_LIMITS and wrapping.terminal_limit is None:
        wrapping = wrapping.replace(terminal_limit=True)
    env = with_room(lambda: (_named if isinstance(source, str) else _adapted)(source, options))
    check_settings(env)
    env = randomized(env, draws, shown, options)
    return wrapping.wrap(shown_to_the_actor(env) if to_actor else env)


def env_names() -> list[str]:
    """Returns the environment names that need no suite prefix."""
    return [*gymnax_names(), *TASKS]


def aliases(name: str) -> list[str]:
    """Returns the names by which presets may refer to an environment, with its own name first."""
    library, _, task = name.partition(":")
    names = [name]
    if (suite := suite_named(name)) and library != "gymnasium":
        names.append(f"{library}:{(found := suite.adapter().find(task))}")
        names += (
            [f"envpool:{suite.adapter().family_of(found).name}"] if library == "envpool" else []
        )
    if library in ("envpool", "gymnasium"):
        names += [same for same in _CLASSIC_CONTROL if task in (same, same.partition("-")[0])]
    return names


def names_code(name: str) -> bool:
    """Returns whether making this environment imports a module that is given in its name."""
    library, colon, task = name.partition(":")
    if library == "gymnasium":
        return ":" in task  # Gymnasium's own "module:ID"
    return bool(colon) and suite_named(name) is None


def _take_draws(source: Any, options: dict[str, Any]) -> Any:
    """Removes `randomize` and any `randomize.NAME` entries from the options, and returns them."""
    is_own = "randomize" in options and _has_own_randomize(source, options["randomize"])
    draws = None if is_own else options.pop("randomize", None)
    written = [name for name in options if name.startswith("randomize.")]
    dotted = {name.removeprefix("randomize."): options.pop(name) for name in written}
    if callable(draws) and not dotted:
        return draws
    if draws is not None and not isinstance(draws, Mapping):
        raise BadInput(
            f"randomize is {draws!r}, but must be a table of options and their ranges. "
            "On the command line, write --env-option randomize.NAME=LOW,HIGH."
        )
    return {name.replace("-", "_"): each for name, each in (draws or {}).items()} | dotted


def _has_own_randomize(source: Any, value: Any) -> bool:
    """Returns whether a third-party environment has an option of its own called `randomize`."""
    if isinstance(source, str) and ":" not in source:
        return False
    if not (value is None or callable(value) or isinstance(value, Mapping)):
        return True
    if isinstance(source, str):
        if suite_named(source):
            return False
        source = import_named(source, "factory")
    if isinstance(source, Env):
        source = type(source)
    return callable(source) and "randomize" in inspect.signature(source).parameters


def _named(name: str, options: dict[str, Any]) -> Env:
    if name in TASKS:
        return _configured(TASKS[name], options)
    if suite := suite_named(name):
        adapter = suite.adapter()
        return adapter.make(adapter.find(name.partition(":")[2]), options)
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
    env, params = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    if suite := suite_of(env):
        return suite.adapter().adapt(source, options, factory)
    if not all(hasattr(env, name) for name in ("reset", "step", "default_params")):
        raise BadInput(
            f"{type(source).__name__} is not an environment. A factory must return one of gymnax "
            "or of a suite in `jaxrl list`, an (env, params) pair, or a jaxrl.types.Env."
        )
    return from_gymnax(env, params, options)


def _bound(factory: Callable[..., Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the factory bound to the options that it accepts, and the remaining options."""
    signature = inspect.signature(factory)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    taken = {k: v for k, v in options.items() if takes_any or k in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise BadInput(f"The factory is {error}. Pass it as an environment option.") from None
    return functools.partial(factory, **taken), {k: v for k, v in options.items() if k not in taken}


def _configured(settings: Any, options: dict[str, Any]) -> Any:
    """Returns `settings` with the options applied. Functions and tracers are not parsed."""
    fields = {field.name for field in dataclasses.fields(settings)}
    as_given = {
        name: value
        for name, value in options.items()
        if name in fields and (callable(value) or isinstance(value, jax.core.Tracer))
    }
    plain = {name: value for name, value in options.items() if name not in as_given}
    parsed = parse_values(settings_of(type(settings)), plain, "environment option")
    return settings.replace(**parsed, **as_given)
