"""Looks up the ids of another library's environments, and parses their options."""

import contextlib
import difflib
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.errors import BadInput, unknown
from jaxrl.settings import Setting

# Another library's constructor raises one of these for a value that it cannot use.
OPTION_ERRORS = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)
_STEP_LIMIT = re.compile("episode_length|max_(episode_)?steps|max_cycles")


def find_id(library: str, name: str, ids: Collection[str], listing: str) -> str:
    """Returns `name` if it is among `ids`, or else its latest version.

    `listing` is code that lists all the ids, which the error message suggests.
    """
    if name in ids:
        return name
    if versions := [each for each in ids if re.fullmatch(rf"{re.escape(name)}-v\d+", each)]:
        return max(versions, key=lambda each: int(each.rpartition("-v")[2]))
    by_lowercase = {each.lower(): each for each in ids}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.4)
    advice = f"Did you mean {by_lowercase[nearest[0]]!r}? " if nearest else ""
    raise BadInput(f"Unknown {library} environment {name!r}. {advice}{listing} has them all.")


def plain_settings(defaults: Mapping[str, Any], bounds: Mapping[str, float]) -> dict[str, Setting]:
    """Returns a setting for each default that is a number, a boolean or a string."""
    defaults = {
        name: np.zeros((), x.dtype).item() if getattr(x, "shape", None) == () else x
        for name, x in defaults.items()
    }
    return {
        name: Setting(name, type(default), default, bounds)
        for name, default in defaults.items()
        if type(default) in (bool, int, float, str)
    }


def arguments_of(maker: Any) -> dict[str, Any]:
    """Returns the default arguments of a function or a class.

    For a class, they include those of the parents that it passes keyword arguments on to.
    """
    found: dict[str, Any] = {}
    for each in maker.__mro__[:-1] if isinstance(maker, type) else [maker]:
        parameters = inspect.signature(each).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        found = {p.name: p.default for p in named} | found
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return found


def parse_options(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the options' names, and the types of those that have a plain default."""
    typed, parsed = plain_settings(defaults, {}), {}
    for name, value in options.items():
        if name not in defaults:
            raise unknown("environment option", name, defaults)
        if isinstance(value, jax.core.Tracer):
            raise BadInput(f"{name} is compiled in, so it cannot be traced or vmapped.")
        if _STEP_LIMIT.fullmatch(name) and value is not None:
            typed[name] = Setting(name, int, None, {"low": 1, "below": 2**31 - 1})
        elif name in typed and typed[name].kind is int and Setting(name, float).parse(value) % 1:
            typed[name] = Setting(name, float)  # libraries often write a default of 1.0 as 1
        parsed[name] = typed[name].parse(value) if name in typed else value
    return parsed


@contextlib.contextmanager
def blaming(name: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Reports a constructor's error as `BadInput` about the options, if any were given."""
    try:
        yield
    except OPTION_ERRORS as error:
        if isinstance(error, BadInput) or not options:
            raise
        raise BadInput(f"{name} does not work with {options}: {error!r}") from error
