"""Finds the settings that have no effect."""

import dataclasses
import re
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxrl.errors import BadInput, unknown
from jaxrl.learning.learner import Learner
from jaxrl.learning.scaling import ScalingLearner
from jaxrl.settings import Setting, settings_of
from jaxrl.spaces import Box
from jaxrl.testing.case import Case, as_arrays, is_equal, is_refused
from jaxrl.training.loop import advance
from jaxrl.training.trainer import initial_state
from jaxrl.types import Agent

# A limit has an effect only when it starts or stops being reached.
_FACTORS = (0.5, 1e-3, 1e3, 1e-12)
_SOME = 0.01  # the value to try for a setting that is 0 or None


def checked_settings(
    case: Case, changes: Mapping[str, Any], elsewhere: Collection[str]
) -> dict[str, Setting]:
    """Returns the settings to check.

    It leaves out those that can have no effect in this case, and those that jaxrl tests itself.
    """
    cls = type(case.agent)
    settings = settings_of(cls)
    for name in (*changes, *elsewhere):
        if name not in settings:
            raise unknown("setting", name, settings)
    left_out = set(elsewhere)
    ours = next(base for base in cls.__mro__ if base.__module__.startswith("jaxrl."))
    if isinstance(case.agent, Learner):  # SGD ignores the other optimisers' float settings
        floats = {name for name, setting in settings_of(Learner).items() if setting.is_traced}
        left_out |= floats - {"learning_rate", "max_grad_norm"}
    if not isinstance(case.env.spec.action, Box) or getattr(case.agent, "policy_head", None):
        left_out |= {"initial_std"} & settings_of(ours).keys()
    if isinstance(case.agent, ScalingLearner):  # these matter only with some spaces
        left_out |= {"scale_observations", "scale_images", "observation_clip", "scale_actions"}
    if ours is not cls:
        left_out |= {name for name, setting in settings_of(ours).items() if not setting.is_traced}
    return {name: x for name, x in settings.items() if name in changes or name not in left_out}


def idle_floats(case: Case, settings: dict[str, Setting], changes: Mapping[str, Any]) -> list[str]:
    """Returns the float settings for which no other value changes the final state.

    Settings that are None are first all given a value, which takes one more compiled program. That
    value is then varied.
    """
    agent = case.agent
    names = [name for name, setting in settings.items() if setting.is_traced]
    unset = [name for name in names if getattr(agent, name) is None]
    filled = agent
    for name in unset:
        first = [changes[name]] if name in changes else []
        filled = next(_accepted(case, filled, name, [*first, _SOME, 0.5, 1.0, 2.0]), filled)

    def shows(name: str) -> bool:
        base = filled if name in unset else agent
        if (value := getattr(base, name)) is None:
            return False
        others = [changes[name]] if name in changes else []
        others += [factor * (value or _SOME) for factor in _FACTORS]
        before = (case.updates if base is agent else case.alone(base))[-1].after.agent
        results = (case.alone(x)[-1].after.agent for x in _accepted(case, base, name, others))
        return any(_is_finite(result) and not is_equal(result, before) for result in results)

    return [name for name in names if not shows(name)]


def idle_statics(case: Case, settings: dict[str, Setting], changes: Mapping[str, Any]) -> list[str]:
    """Returns the static settings for which another value changes no shape and no program."""

    def state(agent: Agent) -> Any:
        return initial_state.eval_shape(as_arrays(agent), case.env, jax.random.key(0))

    def shapes(agent: Agent) -> Any:
        arrays = [(x.shape, x.dtype) for x in jax.tree.leaves(state(agent))]
        return agent.batch_shape(case.env.spec), arrays

    def update(agent: Agent) -> Any:
        return _text(advance.trace(as_arrays(agent), case.env, state(agent), np.float32(0), None))

    def start(agent: Agent) -> Any:
        return _text(initial_state.trace(as_arrays(agent), case.env, jax.random.key(0)))

    def shows(name: str) -> bool:
        value = changes[name] if name in changes else _another(case.agent, settings[name])
        other = dataclasses.replace(case.agent, **{name: value})  # type: ignore[type-var]
        try:
            return any(look(other) != seen for look, seen in original.items())
        except Exception as error:
            error.add_note(f"This was caused by {name}={value!r}. Give another value in `changes`.")
            raise

    original = {look: look(case.agent) for look in (shapes, update, start)}
    return [name for name, setting in settings.items() if not setting.is_traced and not shows(name)]


def _text(traced: Any) -> Any:
    text = re.sub(r" at 0x\w+", "", str(traced.jaxpr))  # an address differs in every trace
    return text, [str(x) for x in traced.jaxpr.consts]


def _accepted(case: Case, agent: Agent, name: str, values: list[float]) -> Iterator[Agent]:
    others = (dataclasses.replace(agent, **{name: value}) for value in values)  # type: ignore[type-var]
    return (other for other in others if not is_refused(other, case.env))


def _is_finite(tree: Any) -> bool:
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


def _another(agent: Agent, setting: Setting) -> Any:
    value, kind = getattr(agent, setting.name), setting.kind
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is Literal:
        return next((option for option in typing.get_args(kind) if option != value), None)
    if kind is bool:
        return not value
    if kind is float:
        return value / 2 if value else _SOME
    if kind is int:
        return 2 * value if value else 4
    if isinstance(value, tuple) and value:
        return value[1:]
    raise BadInput(f"No other value is known for {setting.name}. Give one in `changes`.")
