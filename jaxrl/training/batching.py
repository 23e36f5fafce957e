"""Lifts one environment to a batch that resets on the step after an episode ends."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.training.keys import pack, unpack
from jaxrl.types import Env, Persistent, PyTree, TimeStep

Play = tuple[PyTree, TimeStep]  # an environment's state and its latest row


def reset(env: Env, keys: Array, progress: ArrayLike) -> Play:
    """Starts one episode for each of [B] keys."""
    if env.on_host:
        return env.reset(keys, progress)

    def reset_one(key: Array) -> Play:
        # Python scalars are weakly typed, which would make every scan over them trace twice.
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)), pack(env.reset(key, progress))
        )

    return jax.vmap(reset_one)(keys)


def step(env: Env, play: Play, actions: Array, keys: Array, progress: ArrayLike) -> Play:
    """Steps [B] environments. A JAX environment that has ended stays as it is, and pays 0."""
    state, timestep = play
    if env.on_host:
        return env.step(state, actions, keys, progress)
    stepped = pack(jax.vmap(env.step, (0, 0, 0, None))(unpack(state), actions, keys, progress))
    idle = state, timestep.replace(reward=jnp.zeros_like(timestep.reward))
    return _choose(timestep.last, idle, stepped)


def restart(where: Array, fresh: Play, play: Play) -> Play:
    """Replaces some of the environments by fresh ones, but for their persistent state."""
    return _choose(where, with_persistent(fresh, persistent(play)), play)


def persistent(tree: PyTree) -> list[Persistent]:
    """The persistent parts of an environment state."""
    return list(filter(_is_persistent, jax.tree.leaves(tree, is_leaf=_is_persistent)))


def with_persistent(tree: PyTree, parts: list[Persistent]) -> PyTree:
    """`tree` with its persistent parts replaced."""
    remaining = iter(parts)
    return jax.tree.map(
        lambda x: next(remaining) if _is_persistent(x) else x, tree, is_leaf=_is_persistent
    )


def share_persistent(state: PyTree, source: PyTree) -> PyTree:
    """Gives all environments of `state` the persistent parts of the first one in `source`."""
    parts = jax.tree.map(
        lambda own, given: jnp.broadcast_to(given[0], own.shape),
        persistent(state),
        persistent(source),
    )
    return with_persistent(state, parts)


def average_persistent(state: PyTree, axis_name: str | None) -> PyTree:
    """Averages the persistent parts over environments and devices."""
    means = jax.tree.map(lambda x: x.mean(0, keepdims=True), persistent(state))
    return share_persistent(state, means if axis_name is None else jax.lax.pmean(means, axis_name))


def _is_persistent(node: Any) -> bool:
    return isinstance(node, Persistent)


def _choose(where: Array, chosen: PyTree, others: PyTree) -> PyTree:
    def choose(x: Array, y: Array) -> Array:
        y = y if y.dtype == x.dtype else y.astype(x.dtype)
        return jnp.where(jnp.expand_dims(where, range(1, x.ndim)), x, y)

    return jax.tree.map(choose, chosen, others)
