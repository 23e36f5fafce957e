"""The adapter for gymnax environments, including those whose `step` returns five values."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.envs.actions import Actions, flat_mask
from jaxrl.envs.drawing import draw_gymnax
from jaxrl.envs.foreign import convert_space, split_mask
from jaxrl.envs.options import arguments_of, blaming, plain_settings
from jaxrl.errors import BadInput
from jaxrl.importing import deferred
from jaxrl.settings import Setting, opaque, parse_values
from jaxrl.types import Env, PyTree, Spec, TimeStep

NEEDS_DOWNLOAD = "MNISTBandit-bsuite"
# What gymnax and Craftax call the clock in a state, and its limit in the parameters.
_CLOCKS = {"time": "max_steps_in_episode", "timestep": "max_timesteps"}
# Parameters that gymnax declares but never reads.
_UNREAD = {
    "Acrobot-v1": {"link_length_2"},
    "Asterix-MinAtar": {"shot_cool_down"},
    "Seaquest-MinAtar": {"ramp_interval", "enemy_move_interval"},
}
# CartPole's dynamics read this sum and product, which gymnax does not keep up to date.
_CART_POLE = "gymnax.environments.classic_control.cartpole"
_DERIVED = {
    "total_mass": (operator.add, ("masscart", "masspole")),
    "polemass_length": (operator.mul, ("masspole", "length")),
}


class GymnaxEnv(Env):
    """A gymnax environment with its parameters, which are leaves and so can be traced."""

    params: Any
    env: Any = opaque()
    described: Spec = opaque()
    reports_success: bool = opaque(False)

    @property
    def spec(self) -> Spec:
        return self.described

    @property
    def parameters(self) -> dict[str, Setting]:
        """The options that are fields of `params`."""
        return _parameters(self.params)

    def with_parameters(self, changes: dict[str, Any]) -> "GymnaxEnv":
        """Returns a copy with other parameters, which may be traced, and the same spec."""
        return self.replace(params=_changed(self.params, changes))

    def reset(self, key: Array, progress: ArrayLike) -> tuple[PyTree, TimeStep]:
        reset = self.env.reset_env if _has_plain_step(self.env) else self.env.reset
        obs, state = reset(key, self.params)
        return state, TimeStep.start(**self._observed(obs, {}))

    def step(
        self, state: PyTree, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[PyTree, TimeStep]:
        if "actions" in self.spec.constants:
            action = self.spec.constants["actions"].for_jax(action)
        obs, state, reward, terminated, truncated, info = _transition(
            self.env, key, state, action, self.params
        )
        reward, terminated = jnp.reshape(reward, ()), jnp.reshape(terminated, ())
        fields = self._observed(obs, info)
        return state, TimeStep.after(
            reward=reward, terminated=terminated, truncated=truncated, **fields
        )

    def render(self, state: PyTree, extras: PyTree = None) -> np.ndarray:
        return draw_gymnax(self.env, state, self.params)

    def _observed(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        obs, mask = split_mask(obs)
        wanted, structure = jax.tree.flatten(self.spec.obs)
        arrays = [
            jnp.asarray(x, s.dtype) for s, x in zip(wanted, jax.tree.leaves(obs), strict=True)
        ]
        success = jnp.asarray(info.get("success", 0), jnp.float32)
        return {
            "obs": jax.tree.unflatten(structure, arrays),
            "action_mask": None if mask is None else flat_mask(mask, jnp),
            "stats": {"success": success} if self.reports_success else {},
        }


def from_gymnax(env: Any, params: Any, options: dict[str, Any]) -> GymnaxEnv:
    """Adapts an environment. `options` replace fields of its parameters."""
    with jax.ensure_compile_time_eval():
        params = env.default_params if params is None else params
    changes = _parse_options(_parameters(params), options)
    # Only options that are not traced can affect the spaces.
    fixed = {k: v for k, v in changes.items() if not isinstance(v, jax.core.Tracer)}
    spec, reports_success = _describe(env, _changed(params, fixed))
    return GymnaxEnv(_changed(params, changes), env, spec, reports_success)


def make_gymnax(name: str, options: dict[str, Any]) -> GymnaxEnv:
    """Makes a registered environment. `options` go to its constructor or its parameters."""
    env = _construct(name)
    arguments = _arguments(type(env))
    known = {**_parameters(env.default_params), **arguments}
    parsed = _parse_options(known, options)
    if unread := sorted(_UNREAD.get(name, set()) & set(parsed)):
        raise BadInput(f"gymnax's {name} ignores {unread[0]}. Leave that option out.")
    with blaming(name, options):
        env = _construct(name, **{key: parsed.pop(key) for key in arguments if key in parsed})
        return from_gymnax(env, None, parsed)


def gymnax_names() -> list[str]:
    return [name for name in _gymnax().registered_envs if name != NEEDS_DOWNLOAD]


def derived_from(params: Any, names: Collection[str]) -> list[str]:
    """Returns the names of the parameters that are computed from any of `names`."""
    if all(cls.__module__ != _CART_POLE for cls in type(params).__mro__):
        return []
    return [name for name, (_, sources) in _DERIVED.items() if set(sources) & set(names)]


def _changed(params: Any, changes: dict[str, Any]) -> Any:
    """Applies the changes to `params`, and recomputes derived parameters that were not given."""
    if not changes:
        return params
    params, derived = dataclasses.replace(params, **changes), {}
    for name in derived_from(params, changes):
        combine, sources = _DERIVED[name]
        derived[name] = combine(*(getattr(params, source) for source in sources))
    return dataclasses.replace(params, **derived | changes)


def _gymnax() -> ModuleType:
    # Only its `render` methods use these, and they take longer to import than all of JAX.
    with deferred("matplotlib.pyplot", "seaborn"):
        import gymnax
    return gymnax


@functools.cache
def _construct(name: str, **arguments: Any) -> Any:
    """Makes an environment once. They compare by identity, so a new one would compile again."""
    with jax.ensure_compile_time_eval():
        return _gymnax().make(name, **arguments)[0]


def _arguments(constructor: Callable[..., Any]) -> dict[str, Setting]:
    return plain_settings(arguments_of(constructor), {"low": 0})


def parameter_values(params: Any) -> dict[str, Any]:
    fields = dataclasses.fields(params) if dataclasses.is_dataclass(params) else ()
    return {field.name: getattr(params, field.name) for field in fields}


def _parameters(params: Any) -> dict[str, Setting]:
    fields = dataclasses.fields(params) if dataclasses.is_dataclass(params) else ()
    known = plain_settings(parameter_values(params), {})
    for field in fields:
        if field.name in known:
            kind = float if field.type in (float, "float") else known[field.name].kind
            is_leaf = {"pytree_node": field.metadata.get("pytree_node", True)}
            known[field.name] = dataclasses.replace(known[field.name], kind=kind, metadata=is_leaf)
    for limit in known.keys() & _CLOCKS.values():
        known[limit] = Setting(limit, int, None, {"low": 1, "below": 2**31})
    return known


def _parse_options(known: dict[str, Setting], options: dict[str, Any]) -> dict[str, Any]:
    tracers = {k: v for k, v in options.items() if isinstance(v, jax.core.Tracer) and k in known}
    plain = {k: v for k, v in options.items() if k not in tracers}
    return parse_values(known, plain, "environment option") | tracers


def _is_bundled(env: Any) -> bool:
    return type(env).__module__.startswith("gymnax.environments")


def _has_plain_step(env: Any) -> bool:
    """Whether `step` adds only the reset to `step_env`, so that the reset can be skipped.

    That is so when `step` and `reset` come from a base class that leaves `step_env` to subclasses.
    """
    bases = [cls for cls in type(env).__mro__ if {"step", "reset"} & set(vars(cls))]
    if not bases or not {"step", "reset", "step_env", "reset_env"} <= set(vars(bases[0])):
        return _is_bundled(env)
    return type(env).step_env is not vars(bases[0])["step_env"]


def _is_out_of_time(state: Any, params: Any) -> Array:
    for clock, limit in _CLOCKS.items():
        if hasattr(state, clock) and hasattr(params, limit):
            return getattr(state, clock) >= getattr(params, limit)
    return jnp.array(False)


def _transition(env: Any, key: Array, state: Any, action: Array, params: Any) -> tuple[Any, ...]:
    """Returns gymnax's six values, but with the true next observation at an episode's end."""
    if _has_plain_step(env):
        obs, state, reward, done, info = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):
            return obs, state, reward, done, env.is_truncated(state, params), info
        # The older style has one flag for both kinds of ending, and only the clock tells which.
        truncated = jnp.logical_and(done, _is_out_of_time(state, params))
        return obs, state, reward, jnp.logical_and(done, ~truncated), truncated, info
    values = env.step(key, state, action, params)
    if len(values) not in (5, 6):
        raise BadInput(
            f"step returns {len(values)} values. It must return obs, state, reward, terminated, "
            "truncated, info; or obs, state, reward, done, info."
        )
    if len(values) == 5:
        obs, stepped, reward, done, info = values
        limits = {
            name: x for name, x in parameter_values(params).items() if name in _CLOCKS.values()
        }
        if not limits:  # the final observation may be lost, so no ending can be bootstrapped
            return obs, stepped, reward, done, False, info
        # Repeating the step with a later time limit shows the observation that the reset hid.
        later = dataclasses.replace(params, **{name: x + 1 for name, x in limits.items()})
        final, _, _, ended, _ = env.step(key, state, action, later)
        truncated = jnp.logical_and(done, jnp.logical_not(ended)).reshape(())
        obs = jax.tree.map(lambda x, y: jnp.where(truncated, x, y), final, obs)
        return obs, stepped, reward, jnp.logical_and(done, ended), truncated, info
    obs, state, reward, terminated, truncated, info = values
    if "final_observation" in info:
        final = info["final_observation"]
        obs = jax.tree.map(
            lambda x, y: jnp.where(terminated | truncated, x.reshape(y.shape), y), final, obs
        )
    return obs, state, reward, terminated, truncated, info


def _describe(env: Any, params: Any) -> tuple[Spec, bool]:
    """Returns the spec, and whether `info` has "success".

    The dtypes are found by tracing, because the declared ones are often wrong.
    """
    with jax.ensure_compile_time_eval():
        declared, mask = split_mask(convert_space(env.observation_space(params)))
        actions = Actions.of(env.action_space(params), mask)

    def first_step(key: Array) -> tuple[Any, ...]:
        action = actions.for_jax(spaces.zeros(actions.space))
        return _transition(env, key, env.reset(key, params)[1], action, params)

    obs, *_, info = jax.eval_shape(first_step, jax.random.key(0))
    obs, mask = split_mask(obs)
    wanted, structure = jax.tree.flatten(declared)
    if [s.shape for s in wanted] != (found := [x.shape for x in jax.tree.leaves(obs)]):
        raise BadInput(f"observation_space declares {declared}, but the shapes are {found}.")
    # MinAtar's planes hold only 0 and 1, and as bools they move a quarter of the bytes.
    binary = ".minatar." in type(env).__module__ and _is_bundled(env)
    actual = [
        spaces.Box(s.shape, bool if binary else x.dtype, s.low, s.high)
        if isinstance(s, spaces.Box)
        else s
        for s, x in zip(wanted, jax.tree.leaves(obs), strict=True)
    ]
    constants = {} if actions.is_plain else {"actions": actions}
    spec = Spec(
        jax.tree.unflatten(structure, actual), actions.space, mask is not None, constants=constants
    )
    return spec, "success" in info
