"""The two built-in module libraries, whose correct compositions are known."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.envs.tasks.module_library import FrozenLibrary, TrainableLibrary

_MODULUS, _ENTRIES, _WIDTH = 7, 6, 16


def rotate(x: Array) -> Array:
    return jnp.roll(x, -1, -1)


def increment(x: Array) -> Array:
    return (x + (jnp.arange(_ENTRIES) < 3)) % _MODULUS


def double(x: Array) -> Array:
    return jnp.where(jnp.arange(_ENTRIES) < 3, x, 2 * x % _MODULUS)


def swap(x: Array) -> Array:
    return jnp.concatenate([x[:, 1:2], x[:, :1], x[:, 2:]], -1)


def residues(key: Array, count: int) -> tuple[Array, Array]:
    """Draws vectors modulo 7, labelled with the result of applying the modules 1, 0 and 2."""
    x = jax.random.randint(key, (count, _ENTRIES), 0, _MODULUS, jnp.int32)
    return x, double(rotate(increment(x)))


def quadrants(key: Array, count: int) -> tuple[Array, Array]:
    """Points in a square, labelled by whether their coordinates have the same sign."""
    x = jax.random.uniform(key, (count, 2), jnp.float32, -1, 1)
    return x, (x[:, 0] * x[:, 1] > 0).astype(jnp.int32)


def first_two(x: Array) -> Array:
    return x[:, :2]


_affine = nn.Dense(_WIDTH, kernel_init=nn.initializers.variance_scaling(1, "fan_in", "normal"))

FROZEN = FrozenLibrary(modules=(rotate, increment, double, swap), validation=residues)
TRAINABLE = TrainableLibrary(
    stem=_affine,
    modules=(_affine, _affine, _affine, nn.relu),
    head=first_two,
    training=quadrants,
    validation=quadrants,
)
