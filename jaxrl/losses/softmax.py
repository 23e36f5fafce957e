"""Softmax arithmetic over a last axis that is often only a few actions wide.

The derivatives are given in closed form. Each is then one product that fuses, where automatic
differentiation leaves a chain of small kernels.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

# A reduction is a kernel of its own, and slow over a short axis. Up to this width it is written
# out entry by entry instead, and then fuses with what surrounds it.
_NARROW = 8
_IMPOSSIBLE = -1e4  # a log-probability whose exponential is 0


@jax.custom_jvp
def log_prob(logits: Array, targets: Array) -> Array:
    """[..., n] -> [...]: the log-probabilities, weighted by the constant `targets` and summed."""
    return _row_sum(targets * jnp.where(targets > 0, _log_softmax(logits), 0))


@log_prob.defjvp
def _log_prob_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    logits, targets = primals
    slopes = targets - _row_sum(targets)[..., None] * jnp.exp(_log_softmax(logits))
    return log_prob(logits, targets), (slopes * tangents[0]).sum(-1)


@jax.custom_jvp
def entropy(logits: Array) -> Array:
    """[..., n] -> [...]."""
    log_probs = _log_softmax(logits)
    return -_row_sum(jnp.exp(log_probs) * jnp.maximum(log_probs, _IMPOSSIBLE))


@entropy.defjvp
def _entropy_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    log_probs, total = _log_softmax(*primals), entropy(*primals)
    slopes = -jnp.exp(log_probs) * (jnp.maximum(log_probs, _IMPOSSIBLE) + total[..., None])
    return total, (slopes * tangents[0]).sum(-1)


def _log_softmax(logits: Array) -> Array:
    """A row that is all -inf counts as uniform."""
    logits = jnp.maximum(logits, jnp.finfo(logits.dtype).min / 2)
    if logits.shape[-1] > _NARROW:
        return jax.nn.log_softmax(logits)
    largest = jax.lax.stop_gradient(_fold(jnp.maximum, logits))
    total = sum(jnp.exp(column - largest) for column in jnp.unstack(logits, axis=-1))
    return logits - largest[..., None] - jnp.log(total)[..., None]


def _row_sum(x: Array) -> Array:
    return _fold(jnp.add, x) if x.shape[-1] <= _NARROW else x.sum(-1)


def _fold(combine: Callable[[Array, Array], Array], x: Array) -> Array:
    return functools.reduce(combine, jnp.unstack(x, axis=-1))
