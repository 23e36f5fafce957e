"""Where randomness comes from. An environment's keys depend on its global index, not its device."""

import enum

import jax
import jax.numpy as jnp
from jax import Array


class Use(enum.IntEnum):
    """The independent streams that branch from a key."""

    WEIGHTS = 0
    START = 1
    UPDATES = 2
    ACT = 3
    STEP = 4
    RESET = 5
    LEARN = 6
    EVALUATE = 7


def from_user(key: Array) -> Array:
    """A threefry key from a typed or legacy key of any kind."""
    return as_key(jax.random.bits(key, (2,), jnp.uint32))


def as_key(data: Array) -> Array:
    # Philox fuses better, but fails to compile under pmap in jax 0.10 and 0.11.
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def branch(key: Array, use: Use) -> Array:
    return jax.random.fold_in(key, int(use))


def per_env(key: Array, use: Use, indices: Array, steps: int | None = None) -> Array:
    """[B] keys for the environments with these global indices, or [T, B] given `steps`."""
    own = jax.vmap(jax.random.fold_in, (None, 0))(branch(key, use), indices)
    return own if steps is None else jax.vmap(lambda k: jax.random.split(k, steps), out_axes=1)(own)
