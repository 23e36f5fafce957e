"""The hyperbolic tangent, on which a CPU spends a fifth of a small network's time."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.tuning.choice import current

# tanh(x) = x P(x^2) / Q(x^2): a minimax fit up to _FLAT, with a relative error of 2e-8.
_P = (1.3419824893e-08, 2.0661264645e-05, 3.4989961996e-03, 1.3383980374e-01, 1.0)
_Q = (7.8047305727e-07, 3.2910385762e-04, 2.5890206839e-02, 4.6717301856e-01, 1.0)
_FLAT = 9.0  # beyond this, tanh rounds to 1


def tanh(x: Array) -> Array:
    """`jnp.tanh`. The fast form has two terms fewer than XLA's, and is as exact in float32."""
    return _rational(x) if current().rational_tanh and x.dtype == jnp.float32 else jnp.tanh(x)


@jax.custom_jvp
@jax.jit
def _rational(x: Array) -> Array:
    x = jax.lax.clamp(jnp.float32(-_FLAT), x, jnp.float32(_FLAT))
    return x * _polynomial(_P, x * x) / _polynomial(_Q, x * x)


@_rational.defjvp
def _tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = _rational(*primals)
    return y, tangents[0] * (1 - y * y)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total
