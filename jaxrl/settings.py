"""How the settings of agents and environments are declared, checked and parsed from text.

Settings are the fields of a frozen dataclass that is also a pytree. Float settings are traced: they
are leaves, so `vmap` can sweep them. Settings that decide a shape or the length of a loop are
static: they are compiled in.
"""

import dataclasses
import inspect
import math
import types
import typing
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, Self, dataclass_transform

import jax
import numpy as np
from flax import serialization, struct

from jaxrl.errors import BadInput, unknown

__all__ = ["Settings", "inherited", "opaque", "static", "traced"]


def traced(default: Any, doc: str, **bounds: float) -> Any:
    """Declares a float setting, which can be changed or swept without recompiling.

    `doc` is its help text. `bounds` may be `low` and `high`, which are inclusive, or `above` and
    `below`, which are exclusive.
    """
    return struct.field(default=default, metadata={"doc": doc, **bounds})


def static(default: Any, doc: str, **bounds: float) -> Any:
    """Declares a setting that is compiled in. It takes the same `bounds` as `traced`."""
    return struct.field(pytree_node=False, default=default, metadata={"doc": doc, **bounds})


def inherited(parent: type, name: str, default: Any = dataclasses.MISSING) -> Any:
    """Reuses a setting of a parent or any other class, optionally with a different default."""
    field = {field.name: field for field in dataclasses.fields(parent)}[name]
    default = field.default if default is dataclasses.MISSING else default
    return dataclasses.field(default=default, metadata=field.metadata)


def opaque(default: Any = dataclasses.MISSING) -> Any:
    """Declares a static field, such as a function or module, that has no command-line flag."""
    return struct.field(pytree_node=False, default=default)


@dataclass_transform(frozen_default=True)
class Settings:
    """The base class of agents and environments. Subclasses become frozen dataclass pytrees."""

    def __init_subclass__(cls) -> None:
        _take_new_defaults(cls)
        _register(dataclasses.dataclass(frozen=True)(cls))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, list) and not field.metadata.get("pytree_node", True):
                object.__setattr__(self, field.name, tuple(value))  # static values must hash

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some settings changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def _take_new_defaults(cls: Any) -> None:
    """Treats `clip = 0.1` in a subclass, annotated or not, as a new default for that setting."""
    own = inspect.get_annotations(cls)
    for name, field in getattr(cls, "__dataclass_fields__", {}).items():
        value = vars(cls).get(name, field)
        if isinstance(value, dataclasses.Field):
            continue
        parent = next(x for x in cls.__mro__[1:] if name in inspect.get_annotations(x))
        kind = typing.get_type_hints(parent)[name]
        kinds = [kind, *typing.get_args(kind)] if isinstance(kind, types.UnionType) else [kind]
        spellings = [*kinds, *(getattr(each, "__name__", each) for each in kinds)]
        if isinstance(value, types.FunctionType | property) and name not in own:
            raise BadInput(f"{cls.__name__}.{name} is a method, but also a setting. Rename it.")
        if field.metadata and own.get(name, kind) in spellings:
            own[name] = kind
            value = tuple(value) if isinstance(value, list) else value
            setattr(cls, name, inherited(cls, name, value))
    cls.__annotations__ = own


def _register(cls: type) -> None:
    """Makes a dataclass a pytree whose structure differs from that of every other class.

    With `jax.tree_util.register_dataclass`, which flax uses, classes with the same fields have
    equal tree structures that differ only in their hashes. `jit` would then occasionally reuse the
    program of one class for another.
    """
    is_leaf = {f.name: f.metadata.get("pytree_node", True) for f in dataclasses.fields(cls)}
    leaves = [name for name in is_leaf if is_leaf[name]]
    statics = [name for name in is_leaf if not is_leaf[name]]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in leaves]
        return children, tuple(getattr(node, name) for name in statics)

    def unflatten(values: tuple[Any, ...], children: Any) -> Any:
        return cls(**dict(zip([*statics, *leaves], [*values, *children], strict=True)))

    def to_state(node: Any) -> dict[str, Any]:
        return serialization.to_state_dict({name: getattr(node, name) for name in leaves})

    def from_state(node: Any, state: dict[str, Any]) -> Any:
        targets = {name: getattr(node, name) for name in leaves}
        return dataclasses.replace(node, **serialization.from_state_dict(targets, state))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    serialization.register_serialization_state(cls, to_state, from_state)


@dataclasses.dataclass(frozen=True)
class Setting:
    """One setting's name, type, default, help text and bounds."""

    name: str
    kind: Any  # its type annotation
    default: Any = None
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def doc(self) -> str:
        return self.metadata["doc"]

    @property
    def is_traced(self) -> bool:
        return self.metadata.get("pytree_node", False)

    def parse(self, value: Any) -> Any:
        """Converts a flag's text or a config file's value to this setting's type, and checks it."""
        value = _convert(self.name, value, self.kind)
        self._check_bounds(value)
        return value

    def check(self, value: Any) -> None:
        """Raises unless `value`, as given from Python, is of the right type and in range."""
        if isinstance(value, jax.core.Tracer):
            if not self.is_traced:
                raise BadInput(f"{self.name} is compiled in, so it cannot be traced or vmapped.")
            return
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            if value.ndim or (isinstance(value, jax.Array) and not self.is_traced):
                raise BadInput(f"{self.name} must be one plain value. Sweep floats with jax.vmap.")
            value = value.item()
        if typing.get_origin(self.kind) is Literal and not isinstance(value, str | None):
            raise BadInput(f"{self.name} must be a name, not a {type(value).__name__}. {self.doc}")
        parsed = self.parse(value)
        if parsed != value or (isinstance(value, float) and isinstance(parsed, int)):
            raise BadInput(f"{self.name} is {value!r}, but must be written {parsed!r} in Python.")

    def _check_bounds(self, value: Any) -> None:
        for number in value if isinstance(value, tuple) else [value]:
            if not isinstance(number, int | float):
                continue
            for bound, words, holds in _BOUNDS:
                if bound in self.metadata and not holds(number, self.metadata[bound]):
                    raise BadInput(
                        f"{self.name} is {value}, but must be {words} {self.metadata[bound]}."
                    )


_BOUNDS: list[tuple[str, str, Any]] = [
    ("low", "at least", lambda x, bound: x >= bound),
    ("high", "at most", lambda x, bound: x <= bound),
    ("above", "above", lambda x, bound: x > bound),
    ("below", "below", lambda x, bound: x < bound),
]


def settings_of(cls: type) -> dict[str, Setting]:
    """The documented settings of a class, by name."""
    hints = typing.get_type_hints(cls)
    return {
        field.name: Setting(field.name, hints[field.name], field.default, field.metadata)
        for field in dataclasses.fields(cls)
        if "doc" in field.metadata
    }


def check_settings(settings: Any) -> None:
    """Raises `BadInput` if a setting of this object, or of one that it wraps, is invalid.

    The constructor cannot do this check, because JAX calls it with tracers and placeholders when it
    unflattens the pytree.
    """
    for name, setting in settings_of(type(settings)).items():
        setting.check(getattr(settings, name))
    for field in dataclasses.fields(settings):
        if isinstance(inner := getattr(settings, field.name), Settings):
            check_settings(inner)


def parse_values(
    known: Mapping[str, Setting], values: Mapping[str, Any], kind: str = "setting"
) -> dict[str, Any]:
    """Parses named values. A name may be written with hyphens or underscores."""
    parsed = {}
    for written, value in values.items():
        name = written.replace("-", "_")
        if name not in known:
            raise unknown(kind, written, known)
        if name in parsed:
            raise BadInput(f"{name} is given twice, with hyphens and underscores. Keep one.")
        parsed[name] = known[name].parse(value)
    return parsed


def _convert(name: str, value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    word = str(value).strip().lower()
    if origin in (types.UnionType, typing.Union):
        return None if word == "none" else _convert(name, value, arguments[0])
    if origin is Literal:
        if word not in arguments:
            raise unknown(name, str(value), arguments)
        return word
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
        return tuple(_convert(name, item, arguments[0]) for item in items)
    if kind is bool:
        if word not in ("true", "false"):
            raise BadInput(f"{name} is {value!r}, but must be true or false.")
        return word == "true"
    if kind is str:
        if not isinstance(value, str):
            raise BadInput(f"{name} is {value!r}, but must be text in quotes.")
        return value
    return _number(name, value, whole=kind is int)


def _number(name: str, value: Any, whole: bool) -> int | float:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        example = "1000000 or 1e6" if whole else "0.001 or 1e-3"
        raise BadInput(f"{name} is {value!r}, but must be a number such as {example}.") from None
    largest = 2.0**62 if whole else 3e38
    if not abs(float(number)) <= largest:
        raise BadInput(f"{name} is {value}, but must be a finite number below {largest:.0e}.")
    if whole and number != math.floor(number):
        raise BadInput(f"{name} is {value}, but must be a whole number.")
    return int(number) if whole else float(number)
