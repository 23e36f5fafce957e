"""`check_env` runs an environment with random actions and reports any problems that it finds."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from jaxrl import spaces
from jaxrl.envs.foreign import convert_space
from jaxrl.envs.registry import make_env
from jaxrl.envs.simulators import PythonEnv, some_action
from jaxrl.envs.suites.gymnax import GymnaxEnv
from jaxrl.envs.wrappers import EnvWrapper
from jaxrl.errors import BadInput
from jaxrl.settings import Setting
from jaxrl.types import Env, PyTree, Spec, TimeStep

_EPISODES = 16
_STEPS = Setting("steps", int, metadata={"low": 1})


def check_env(env: Any, *, steps: int = 200, random_start: bool = True) -> None:
    """Checks an environment by running 16 episodes with random actions.

    It looks for shapes and dtypes that differ from the declared ones or that change after a step,
    numbers that are not finite, discrete observations that are out of range, action masks that
    allow no action, and a reset that ignores its random key.

    Args:
        env: Anything that `make_env` accepts.
        steps: The maximum number of steps to run in each episode.
        random_start: Pass False if every episode is meant to start in the same state.

    Raises:
        BadInput: If there are problems. The message has one line for each.
    """
    env, steps = make_env(env), _STEPS.parse(steps)
    problems = list(_foreign_problems(env))
    if not problems and not env.on_host:
        problems += _layout_problems(env)
    if not problems:  # otherwise the episodes would fail, with a less helpful message
        problems += _play_problems(env, steps, random_start)
    if problems:
        lines = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
        raise BadInput(f"The environment has problems:{lines}")


def _foreign_problems(env: Env) -> Iterator[str]:
    """Checks another library's environment directly, since the adapter's casts hide errors."""
    while isinstance(env, EnvWrapper):
        env = env.env
    if isinstance(env, GymnaxEnv):
        declared = env.env.observation_space(env.params)
        key, action = jax.random.key(0), spaces.zeros(env.spec.action)
        if "actions" in env.spec.constants:
            action = env.spec.constants["actions"].for_jax(action)
        first, state = env.env.reset(key, env.params)
        second = jax.eval_shape(env.env.step, key, state, action, env.params)[0]
    elif isinstance(env, PythonEnv) and env.spec.agents is None:
        with env.factory() as one:
            declared, first = one.observation_space, one.reset(seed=0)[0]
            mask = env.rules.reset(one, 0).info.get("mask") if env.spec.action_mask else None
            second = one.step(some_action(env.spec.constants["actions"], mask))[0]
    else:
        return
    for when, obs in (("reset", first), ("step", second)):
        yield from _differences(f"{when}: obs", obs, convert_space(declared), "its space")


def _layout_problems(env: Env) -> Iterator[str]:
    spec, key = env.spec, jax.random.key(0)
    agents = () if spec.agents is None else (spec.agents,)
    state, first = jax.eval_shape(env.reset, key, 1.0)
    stepped, second = jax.eval_shape(env.step, state, spaces.zeros(spec.action, *agents), key, 1.0)
    flag, flags = jnp.zeros((), bool), jnp.zeros(agents, bool)
    wanted = {
        "obs": spaces.zeros(spec.obs, *agents),
        "reward": jnp.zeros(agents, jnp.float32),
        "first": flag,
        "last": flag,
        "terminated": flags,
        "action_mask": None,
    }
    if spec.action_mask and not isinstance(spec.action, spaces.Box):
        wanted["action_mask"] = jnp.zeros((*agents, spec.action.choices), bool)
    for when, row in (("reset", first), ("step", second)):
        for name, like in wanted.items():
            yield from _differences(f"{when}: {name}", getattr(row, name), like, "the spec")
    yield from _differences("step: state", stepped, state, "reset")
    for name in ("alive", "stats", "labels"):
        yield from _differences(
            f"step: {name}", getattr(second, name), getattr(first, name), "reset"
        )


def _differences(name: str, found: PyTree, wanted: PyTree, source: str) -> Iterator[str]:
    """Describes how a tree of arrays differs from a tree of expected shapes and dtypes."""
    arrays, likes = _by_path(name, found), _by_path(name, wanted)
    if arrays.keys() != likes.keys():
        have, want = ([path.split(": ")[1] for path in tree] for tree in (arrays, likes))
        yield f"{name} holds {have}, but {source} has {want}."
        return
    for path, like in likes.items():
        x = arrays[path] if hasattr(arrays[path], "dtype") else np.asarray(arrays[path])
        if x.shape != like.shape:
            yield f"{path} has shape {x.shape}, but {source} has {like.shape}."
        is_bits = isinstance(like, spaces.Box) and like.dtype == bool  # MultiBinary holds int8
        if is_bits or isinstance(like, spaces.Discrete | spaces.MultiDiscrete):
            if x.dtype.kind not in "iub":
                yield f"{path} has dtype {x.dtype}, but {source} has integers."
        elif jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True) != like.dtype:
            yield f"{path} has dtype {x.dtype}, but {source} has {like.dtype}."


def _play_problems(env: Env, steps: int, random_start: bool) -> Iterator[str]:
    reset: Any = env.reset
    step: Any = env.step
    if not env.on_host:
        reset, step = jax.jit(jax.vmap(reset, (0, None))), jax.jit(jax.vmap(step, (0, 0, 0, None)))
    keys = functools.partial(_keys, jax.random.key(0))
    state, row = play = reset(keys(0), 1.0)
    if random_start and all((x == x[0]).all() for x in _arrays(row.obs if env.on_host else play)):
        yield (
            f"reset ignores its key: {_EPISODES} keys gave the same start. "
            "If that is intended, pass random_start=False."
        )
    again = reset(keys(0), 1.0)[1] if env.on_host else row
    if env.on_host and not all(map(np.array_equal, _arrays(row.obs), _arrays(again.obs))):
        yield "reset ignores its key: one seed gave two starts. Draw from `self.np_random`."
    playing = np.ones(_EPISODES, bool)
    for time in range(steps + 1):
        if problems := list(_value_problems(env, jax.device_get(row), playing)):
            yield from (f"{f'step {time}' if time else 'reset'}: {line}" for line in problems)
            return
        playing &= ~np.asarray(row.last)
        if time == steps or not playing.any():
            return
        actions = _random_actions(env.spec, keys(2 * time + 1), row.action_mask)
        state, row = step(state, actions, keys(2 * time + 2), 1.0)


def _value_problems(env: Env, row: TimeStep, playing: np.ndarray) -> Iterator[str]:
    spec, on_host = env.spec, env.on_host
    # The stats of an environment that runs outside JAX are NaN where `info` has no such entry.
    for name in ("obs", "reward") if on_host else ("obs", "reward", "stats"):
        for path, x in _by_path(name, getattr(row, name)).items():
            if not np.isfinite(x[playing]).all():
                yield f"{path} holds {'NaN' if np.isnan(x[playing]).any() else 'an infinity'}."
    for (path, x), space in zip(
        _by_path("obs", row.obs).items(), jax.tree.leaves(spec.obs), strict=True
    ):
        if not isinstance(space, spaces.Box):
            sizes = np.reshape(spaces.sizes_of(space), space.shape)
            if ((x[playing] < 0) | (x[playing] >= sizes)).any():
                yield f"{path} lies outside {space}."
    if row.action_mask is not None and not row.action_mask[playing & ~row.last].any(-1).all():
        yield "action_mask allows no action."


@jax.jit
def _keys(key: Array, index: int) -> Array:
    return jax.random.split(jax.random.fold_in(key, index), _EPISODES)


@functools.partial(jax.jit, static_argnums=0)
def _random_actions(spec: Spec, keys: Array, masks: Array | None) -> Array:
    sample: Any = functools.partial(spaces.sample, spec.action)
    if spec.agents is not None:
        sample = jax.vmap(sample)
        keys = jax.vmap(functools.partial(jax.random.split, num=spec.agents))(keys)
    return jax.vmap(sample)(keys, masks)


def _by_path(name: str, tree: PyTree) -> dict[str, Any]:
    return {name + keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _arrays(tree: PyTree) -> list[np.ndarray]:
    return [
        np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x)
        for x in jax.tree.leaves(tree)
    ]
