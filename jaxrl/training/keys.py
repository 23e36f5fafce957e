"""The random keys of a run. An environment's keys depend on its global index, not on its device."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl.types import PyTree

_SALT = 0x6A61_7872  # keeps our streams apart from what a user derives from the same key


class Use(enum.IntEnum):
    """The independent random streams that are derived from a key."""

    WEIGHTS = 0
    START = 1
    UPDATES = 2
    ACT = 3
    STEP = 4
    RESET = 5
    LEARN = 6


def from_user(key: Array) -> Array:
    """Returns a threefry key, given a typed or legacy key of any implementation."""
    data = jax.random.key_data(key)
    if data.shape != (2,):
        data = jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.fold_in(as_key(data), _SALT)


def as_key(data: Array) -> Array:
    # Philox fuses better, but fails to compile under pmap in jax 0.10 and 0.11.
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def branch(key: Array, use: Use) -> Array:
    """Returns the key for one use. `key` must be freshly hashed, as by `from_user` or `fold_in`."""
    return per_env(key, use, jnp.zeros((), jnp.uint32))


def per_env(key: Array, use: Use, indices: Array, steps: int | None = None) -> Array:
    """Returns a key for each of the environments with these global indices.

    The shape is [B], or [T, B] if `steps` is given. Threefry is a cipher, so any distinct keys give
    independent streams (Salmon et al. 2011). Adding an offset to a hashed key is therefore as good
    as splitting it, and costs nothing.
    """
    time = 0 if steps is None else jnp.arange(steps, dtype=jnp.uint32)[:, None]
    offsets = jnp.broadcast_arrays(jnp.uint32(indices), jnp.uint32(time * len(Use) + use.value))
    return as_key(jax.random.key_data(key) + jnp.stack(offsets, -1).astype(jnp.uint32))


class _Packed(struct.PyTreeNode):
    data: Array
    kind: Any = struct.field(pytree_node=False)


def pack(tree: PyTree) -> PyTree:
    """Replaces typed keys, which NumPy cannot hold, by their data."""

    def packed(x: Any) -> Any:
        is_key = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return _Packed(jax.random.key_data(x), str(jax.random.key_impl(x))) if is_key else x

    return jax.tree.map(packed, tree)


def unpack(tree: PyTree) -> PyTree:
    """The reverse of `pack`."""

    def unpacked(x: Any) -> Any:
        return jax.random.wrap_key_data(x.data, impl=x.kind) if isinstance(x, _Packed) else x

    return jax.tree.map(unpacked, tree, is_leaf=lambda x: isinstance(x, _Packed))
