"""Environments: adapters for other libraries, wrappers, and jaxrl's built-in tasks."""

import functools

from jaxrl.envs.registry import make_env
from jaxrl.importing import submodule

__all__ = ["make_env"]

__getattr__ = functools.partial(submodule, __name__)
