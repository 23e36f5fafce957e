"""Domain randomisation (Tobin et al. 2017; Peng et al. 2018): options drawn for each episode."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.envs.suites.gymnax import GymnaxEnv, derived_from, from_gymnax
from jaxrl.envs.tracing import trace
from jaxrl.envs.wrappers import Play, StatefulWrapper
from jaxrl.errors import BadInput, unknown
from jaxrl.settings import Setting, opaque, settings_of
from jaxrl.types import PRIVILEGED, Env, PyTree, Spec, TimeStep

_SAMPLES = 1024  # the number of draws used to estimate the range of a sampling function

Ranges = dict[str, tuple[float, float]]
# Pairs of an option's name and a function of a key that draws it. The name is None if the function
# returns a dict of options.
Samplers = tuple[tuple[str | None, Callable[[Array], Any]], ...]


class Randomized(StatefulWrapper):
    """Draws some options when an episode starts, and keeps them in its state."""

    ranges: Ranges
    samplers: Samplers = opaque()
    shown: bool = opaque()
    described: Spec = opaque()

    @property
    def spec(self) -> Spec:
        return self.described

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        draw_key, key = jax.random.split(key)
        drawn = _draw(self.ranges, self.samplers, draw_key)
        state, timestep = _with_options(self.env, drawn).reset(key, progress)
        return (state, drawn), self._showing(timestep, drawn)

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        inner, drawn = state
        inner, timestep = _with_options(self.env, drawn).step(inner, action, key, progress)
        return (inner, drawn), self._showing(timestep, drawn)

    def render(self, state: PyTree, extras: PyTree = None) -> np.ndarray:
        return _with_options(self.env, state[1]).render(state[0], extras)

    def describe(self, state: PyTree) -> str | None:
        return _with_options(self.env, state[1]).describe(state[0])

    def _showing(self, timestep: TimeStep, drawn: dict[str, Array]) -> TimeStep:
        if not self.shown:
            return timestep
        values = jnp.stack([drawn[name] for name in sorted(drawn)])
        values = jnp.broadcast_to(values, (*timestep.reward.shape, len(drawn)))  # for each agent
        return timestep.replace(obs=_beside(timestep.obs, values))


def randomized(env: Env, how: Any, shown: bool, fixed: Collection[str]) -> Env:
    """Wraps `env` to draw options for each episode, as `make_env`'s `randomize` describes.

    `fixed` names the options that were given a fixed value.
    """
    ranges, samplers = _parsed(how)
    if not ranges and not samplers:
        if shown:
            raise BadInput("observe_randomized has no effect without randomize. Give that too.")
        return env
    if env.on_host:
        raise BadInput(
            "randomize works only on JAX environments. Draw the values in the host environment's "
            "own reset."
        )
    reach = ranges | _sampled_reach(samplers)
    _check_options(env, reach, fixed)
    _check_read(env, reach)
    known = {name: ends for name, ends in reach.items() if not _is_traced(ends)}
    at_ends = [_spec_at(env, {name: ends[i] for name, ends in known.items()}) for i in (0, 1)]
    spec = _widest(*at_ends)
    if shown:
        if isinstance(spec.obs, dict) and PRIVILEGED in spec.obs:
            raise BadInput(
                f"The observation has an entry {PRIVILEGED!r} already. Rename it, or leave out "
                "observe_randomized."
            )
        hidden = {PRIVILEGED: (*spec.constants.get(PRIVILEGED, ()), PRIVILEGED)}
        obs = _beside(spec.obs, spaces.Box((len(reach),)))
        spec = dataclasses.replace(spec, obs=obs, constants=spec.constants | hidden)
    return Randomized(env, ranges, samplers, shown, spec)


def _draw(ranges: Ranges, samplers: Samplers, key: Array) -> dict[str, Array]:
    keys = iter(jax.random.split(key, len(ranges) + len(samplers)))
    drawn = {
        name: jax.random.uniform(next(keys), (), jnp.float32, *ranges[name])
        for name in sorted(ranges)
    }
    for name, sample in samplers:
        drawn |= sample(next(keys)) if name is None else {name: sample(next(keys))}
    return {name: jnp.asarray(value, jnp.float32) for name, value in drawn.items()}


def _with_options(env: Env, values: dict[str, Any]) -> Env:
    return env.with_parameters(values) if isinstance(env, GymnaxEnv) else env.replace(**values)


def _beside(obs: PyTree, privileged: Any) -> dict[str, PyTree]:
    return {**(obs if isinstance(obs, dict) else {"obs": obs}), PRIVILEGED: privileged}


def _parsed(how: Any) -> tuple[Ranges, Samplers]:
    if callable(how):
        return {}, ((None, how),)
    given = {name: each for name, each in sorted(how.items()) if str(each).lower() != "none"}
    ranges = {name: _range(name, each) for name, each in given.items() if not callable(each)}
    return ranges, tuple((name, each) for name, each in given.items() if callable(each))


def _range(name: str, given: Any) -> tuple[float, float]:
    if isinstance(given, np.ndarray | jax.Array) and given.ndim == 1:
        given = tuple(given)
    traced = isinstance(given, list | tuple) and _is_traced(given)
    ends = given if traced else Setting(f"randomize.{name}", tuple[float, ...]).parse(given)
    if len(ends) != 2:
        raise BadInput(f"randomize.{name} is {given!r}, but must be two numbers, low and high.")
    low, high = ends
    if not traced and low > high:
        raise BadInput(f"The range of {name} is reversed. Write {high}, {low}.")
    return low, high


def _is_traced(values: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in values)


def _sampled_reach(samplers: Samplers) -> Ranges:
    """Checks the sampling functions, and returns the minimum and the maximum of many draws."""
    if not samplers:
        return {}
    for name, sample in samplers:
        title = "randomize" if name is None else f"randomize[{name!r}]"
        shapes, [reads_key] = trace(title, sample, jax.random.key(0))
        values = shapes if name is None else {name: shapes}
        if not isinstance(values, Mapping) or not values:
            raise BadInput(f"{title} must return a dict, with a number for each option's name.")
        if any(getattr(x, "shape", None) != () for x in values.values()):
            raise BadInput(f"{title} returns {shapes}, but an option is one number.")
        if not reads_key:
            raise BadInput(
                f"{title} ignores its key, so all episodes would be alike. Draw with jax.random."
            )
    with jax.ensure_compile_time_eval():
        keys = jax.random.split(jax.random.key(0), _SAMPLES)
        drawn = jax.vmap(lambda key: _draw({}, samplers, key))(keys)
        reach = {name: (x.min(), x.max()) for name, x in drawn.items()}
    return {name: _range(name, ends) for name, ends in reach.items()}


def _check_options(env: Env, reach: Ranges, fixed: Collection[str]) -> None:
    known = env.parameters if isinstance(env, GymnaxEnv) else settings_of(type(env))
    floats = [name for name, s in known.items() if s.is_traced and s.kind in (float, float | None)]
    for name, ends in reach.items():
        if name not in known:
            raise unknown("option to randomize", name, floats)
        if name not in floats:
            raise BadInput(
                f"{name} cannot be randomized: only floats can, unless they are compiled in. "
                "Sweep it instead."
            )
        if name in fixed:
            raise BadInput(
                f"{name} is both set and randomized. Leave one out, or give randomize.{name}=none."
            )
        for follower in derived_from(env.params, [name]) if isinstance(env, GymnaxEnv) else ():
            if follower in fixed:
                raise BadInput(
                    f"{follower} is set, but follows {name}, which is randomized. Leave it out."
                )
        for end in ends:
            try:
                known[name].check(end)
            except BadInput as error:
                raise BadInput(
                    f"randomize draws out of bounds: {error} Narrow the range."
                ) from None


def _check_read(env: Env, names: Collection[str]) -> None:
    """Raises unless the environment runs with these options traced, and reads each of them."""
    action = spaces.zeros(env.spec.action, *filter(None, [env.spec.agents]))

    def first_step(values: dict[str, Array]) -> tuple[Play, Play]:
        varied, key = _with_options(env, values), jax.random.key(0)
        start = varied.reset(key, 0.0)
        return start, varied.step(start[0], action, key, 0.0)

    title = f"the environment with {', '.join(names)} randomized"
    fix = "Use such an option only in JAX's operations, or sweep it instead."
    _, read = trace(title, first_step, dict.fromkeys(names, np.float32(0)), fix=fix)
    for name, is_read in zip(sorted(names), read, strict=True):
        if not is_read:
            raise BadInput(f"The environment never reads {name}. Leave it out of randomize.")


def _spec_at(env: Env, values: dict[str, float]) -> Spec:
    if isinstance(env, GymnaxEnv):
        return from_gymnax(env.env, env.params, values).spec
    return env.replace(**values).spec


def _widest(one: Spec, other: Spec) -> Spec:
    """Widens the bounds of each Box to cover both specs.

    An option such as a motor's limit moves the bounds, and the agent must be able to use the whole
    range.
    """

    def both(x: spaces.Space, y: spaces.Space) -> spaces.Space:
        if isinstance(x, spaces.Box) and isinstance(y, spaces.Box) and x.shape == y.shape:
            low, high = np.minimum(x.low, y.low), np.maximum(x.high, y.high)
            return spaces.like(x, x.shape, x.dtype, low, high)
        if x != y:
            raise BadInput(f"randomize changes a space from {x} to {y}. Sweep that option instead.")
        return x

    obs, action = jax.tree.map(both, (one.obs, one.action), (other.obs, other.action))
    return dataclasses.replace(one, obs=obs, action=action)
