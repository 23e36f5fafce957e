"""Helpers that import what a user names, and that delay imports until they are needed."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from jaxrl.errors import BadInput, unknown


def import_named(name: str, kind: str) -> Any:
    """Imports and returns the object that "my_module:attribute" names.

    Importing runs code, so the name must not come from a file.
    """
    module_name, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise BadInput(
            f"Cannot import {module_name!r} ({type(error).__name__}: {error}). "
            f"Write my_module:{kind}, with the module in this folder or on PYTHONPATH."
        ) from error
    if not hasattr(module, attribute):
        public = [name for name in vars(module) if not name.startswith("_")]
        raise unknown(f"{kind} in {module_name}:", attribute, public)
    return getattr(module, attribute)


def require(extra: str, what: str, *modules: str) -> None:
    """Raises `BadInput` unless the modules of an extra are installed."""
    if not all(map(importlib.util.find_spec, modules)):
        raise BadInput(
            f"{what} needs the extra {extra}: pip install '.[{extra}]' in jaxrl's source."
        )


def submodule(package: str, name: str) -> ModuleType:
    """Imports a submodule for a package's `__getattr__`.

    This makes dotted names work after a plain `import jaxrl`.
    """
    if name.startswith("_") or not importlib.util.find_spec(f"{package}.{name}"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


@contextlib.contextmanager
def deferred(*names: str) -> Iterator[None]:
    """Within this block, importing one of these modules gives a stand-in that loads it on use."""
    stand_ins = [_StandIn(name) for name in names if name not in sys.modules]
    sys.modules.update({module.__name__: module for module in stand_ins})
    try:
        yield
    finally:
        for module in stand_ins:
            _withdraw(module)


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` and the import system probe every module for these
            raise AttributeError(name)
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw(stand_in: ModuleType) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
