"""Softmax arithmetic over a last axis that is often only a few actions wide.

A reduction is a separate kernel, and is slow over a short axis. A narrow reduction is therefore
written out entry by entry, so that it fuses with the operations around it. The derivatives are
given in closed form. Each is then one product, whereas automatic differentiation would leave a
chain of small kernels.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning.choice import current

_IMPOSSIBLE = -1e4  # a log-probability whose exponential is 0
_ONE_HOT = 256  # the most choices for which a one-hot row is worth its size


def log_prob(logits: Array, targets: Array) -> Array:
    """[..., n] -> [...]: the log-probabilities, weighted by the constant `targets` and summed."""
    form = _closed_log_prob if current().narrow else _log_prob
    return form(logits, jax.lax.stop_gradient(targets))


def log_prob_of(logits: Array, index: Array) -> Array:
    """[..., n], [...] -> [...]: the log-probability at `index`, or 0 if that is out of range."""
    choices = logits.shape[-1]
    if choices <= _ONE_HOT:  # unlike a gather, it fuses and has no scatter in its gradient
        return log_prob(logits, (index[..., None] == jnp.arange(choices)).astype(logits.dtype))
    logits, index = _finite(logits), jnp.asarray(index, jnp.int32)
    largest = jax.lax.stop_gradient(logits.max(-1))
    log_total = jnp.log(jnp.exp(logits - largest[..., None]).sum(-1))
    chosen = jnp.vectorize(lambda row, at: row[at], signature="(n),()->()")(logits, index)
    return jnp.where((index >= 0) & (index < choices), chosen - largest - log_total, 0)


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


def _finite(logits: Array) -> Array:
    """A row that is all -inf counts as uniform."""
    return jnp.maximum(logits, jnp.finfo(logits.dtype).min / 2)


def _log_softmax(logits: Array) -> Array:
    logits = _finite(logits)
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
