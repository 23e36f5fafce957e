"""Softmax arithmetic over a last axis that is often only a few actions wide.

A reduction is a kernel of its own, and slow over a short axis. A narrow one is written out entry by
entry instead, and then fuses with what surrounds it. The derivatives are given in closed form: each
is then one product, where automatic differentiation leaves a chain of small kernels.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning.choice import current

_IMPOSSIBLE = -1e4  # a log-probability whose exponential is 0


def log_prob(logits: Array, targets: Array) -> Array:
    """[..., n] -> [...]: the log-probabilities, weighted by the constant `targets` and summed."""
    form = _closed_log_prob if current().narrow else _log_prob
    return form(logits, jax.lax.stop_gradient(targets))


def entropy(logits: Array) -> Array:
    """[..., n] -> [...]."""
    return (_closed_entropy if current().narrow else _entropy)(logits)


def argmax(x: Array) -> Array:
    """`x.argmax(-1)`: the first of the largest entries, or the first NaN."""
    if not _is_narrow(x):
        return x.argmax(-1)
    best, *others = jnp.unstack(x, axis=-1)
    index = jnp.zeros(best.shape, int)
    for place, column in enumerate(others, 1):
        wins = ~(column <= best) & ~jnp.isnan(best)
        index, best = jnp.where(wins, place, index), jnp.where(wins, column, best)
    return index


def _log_prob(logits: Array, targets: Array) -> Array:
    return _row_sum(targets * jnp.where(targets > 0, _log_softmax(logits), 0))


def _entropy(logits: Array) -> Array:
    log_probs = _log_softmax(logits)
    return -_row_sum(jnp.exp(log_probs) * jnp.maximum(log_probs, _IMPOSSIBLE))


_closed_log_prob, _closed_entropy = jax.custom_jvp(_log_prob), jax.custom_jvp(_entropy)


@_closed_log_prob.defjvp
def _log_prob_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    logits, targets = primals
    slopes = targets - _row_sum(targets)[..., None] * jnp.exp(_log_softmax(logits))
    return _closed_log_prob(logits, targets), (slopes * tangents[0]).sum(-1)


@_closed_entropy.defjvp
def _entropy_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    log_probs, total = _log_softmax(*primals), _closed_entropy(*primals)
    slopes = -jnp.exp(log_probs) * (jnp.maximum(log_probs, _IMPOSSIBLE) + total[..., None])
    return total, (slopes * tangents[0]).sum(-1)


def _log_softmax(logits: Array) -> Array:
    """A row that is all -inf counts as uniform."""
    logits = jnp.maximum(logits, jnp.finfo(logits.dtype).min / 2)
    if not _is_narrow(logits):
        return jax.nn.log_softmax(logits)
    largest = jax.lax.stop_gradient(_fold(jnp.maximum, logits))
    total = sum(jnp.exp(column - largest) for column in jnp.unstack(logits, axis=-1))
    return logits - largest[..., None] - jnp.log(total)[..., None]


def _is_narrow(x: Array) -> bool:
    return 0 < x.shape[-1] <= current().narrow


def _row_sum(x: Array) -> Array:
    return _fold(jnp.add, x) if _is_narrow(x) else x.sum(-1)


def _fold(combine: Callable[[Array, Array], Array], x: Array) -> Array:
    return functools.reduce(combine, jnp.unstack(x, axis=-1))
