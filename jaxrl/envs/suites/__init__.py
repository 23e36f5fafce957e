"""The suites: libraries whose environments are named with a prefix. Each has one adapter.

An adapter is a module with four functions. `find(name)` returns the id, `defaults(id)` returns the
options and their defaults, `make(id, options)` makes an environment, and `adapt(object, options,
factory)` adapts an existing one. If users can register ids with the library, `maker(id)` returns
the class or function behind an id. An adapter is imported only when it is needed.
"""

import importlib
import importlib.util
from types import ModuleType
from typing import Any, NamedTuple

from jaxrl.errors import BadInput


class Suite(NamedTuple):
    prefix: str  # also the name of its adapter and of its extra
    package: str
    example: str
    runs_on: str
    bases: tuple[str, ...] = ()  # the modules that define the base classes of its environments

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    @property
    def install_command(self) -> str:
        return f"pip install '.[{self.prefix}]'"

    def adapter(self) -> ModuleType:
        if not self.is_installed:
            raise BadInput(
                f"{self.prefix} environments need the {self.prefix} extra. "
                f"In the folder of jaxrl's source, run: {self.install_command}"
            )
        return importlib.import_module(f"{__name__}.{self.prefix}")


_ALL = [
    Suite("brax", "brax", "inverted_pendulum", "device", ("brax.envs.base",)),
    Suite("craftax", "craftax", "Craftax-Classic-Symbolic-v1", "device", ("craftax.",)),
    Suite("envpool", "envpool", "Pong-v5", "host"),
    Suite("gymnasium", "gymnasium", "Taxi-v4", "host", ("gymnasium.core", "gymnasium.vector.")),
    Suite("jaxmarl", "jaxmarl", "SMAX_3m", "device", ("jaxmarl.",)),
    Suite("jumanji", "jumanji", "Snake-v1", "device", ("jumanji.env",)),
    Suite("navix", "navix", "Navix-DoorKey-5x5-v0", "device", ("navix.environments.",)),
    Suite("pettingzoo", "pettingzoo", "mpe/simple_spread", "host", ("pettingzoo.utils.env",)),
    Suite("playground", "mujoco_playground", "CartpoleBalance", "device", ("mujoco_playground.",)),
    Suite("xminigrid", "xminigrid", "MiniGrid-DoorKey-5x5", "device", ("xminigrid.environment",)),
]
SUITES = {suite.prefix: suite for suite in _ALL}


def suite_named(name: str) -> Suite | None:
    """Returns the suite of PREFIX:ID, or None if the prefix is not a suite's.

    It also returns None if the prefix names a module of the user's, as in module:factory.
    """
    prefix, colon, _ = name.partition(":")
    if not colon or (suite := SUITES.get(prefix)) is None:
        return None
    module = importlib.util.find_spec(prefix)
    if module and module.origin and (prefix != suite.package or module.parent != prefix):
        return None
    return suite


def suite_of(env: Any) -> Suite | None:
    """Returns the suite that an environment object belongs to. Its outermost class decides."""
    for cls in type(env).__mro__:
        for suite in _ALL:
            if cls.__module__.startswith(suite.bases):
                return suite
    return None
