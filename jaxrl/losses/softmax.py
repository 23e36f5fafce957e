"""Softmax arithmetic over a last axis that is often only a few actions wide."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

# A reduction is a kernel of its own, and slow over a short axis. Up to this width it is written
# out entry by entry instead, and then fuses with what surrounds it.
_NARROW = 8


def row_sum(x: Array) -> Array:
    """[..., n] -> [...]."""
    return _fold(jnp.add, x) if x.shape[-1] <= _NARROW else x.sum(-1)


def log_softmax(logits: Array) -> Array:
    """[..., n] -> [..., n]."""
    if logits.shape[-1] > _NARROW:
        return jax.nn.log_softmax(logits)
    largest = jax.lax.stop_gradient(_fold(jnp.maximum, logits))
    shifted = [column - largest for column in jnp.unstack(logits, axis=-1)]
    log_total = jnp.log(functools.reduce(jnp.add, map(jnp.exp, shifted)))
    return jnp.stack([column - log_total for column in shifted], -1)


def _fold(combine: Callable[[Array, Array], Array], x: Array) -> Array:
    return functools.reduce(combine, jnp.unstack(x, axis=-1))
