"""Messages between agents. A, the agent axis, is the last one before the features."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.networks.layers import affine

__all__ = ["Communication"]


def uniform_within(fan_in: int) -> nn.initializers.Initializer:
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape: jax.random.uniform(key, shape, jnp.float32, -bound, bound)  # type: ignore[misc, return-value]


class Linear(nn.Module):
    """An affine layer whose parameters start uniform in +-1 / sqrt(inputs).

    With `zero_init`, the kernel starts at 0.
    """

    features: int
    dtype: DTypeLike = jnp.float32
    zero_init: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        uniform = uniform_within(x.shape[-1])
        start = nn.initializers.zeros if self.zero_init else uniform
        kernel = self.param("kernel", start, (x.shape[-1], self.features))
        bias = self.param("bias", uniform, (self.features,))
        return affine(x, kernel, bias, self.dtype).astype(jnp.float32)


class Communication(nn.Module):
    """The message each agent receives from the others (Sukhbaatar et al. 2016, arXiv:1605.07736).

        c[j] = C(m[j] sum_{i != j} m[i] h[i] / Z),  m = alive and talking

    C is affine. Z is the number of other living agents, or 1 without `average`. Each agent's own
    term is subtracted from a single total, so the cost is linear in the number of agents.

    >>> hidden, everyone = jnp.ones((3, 8)), jnp.ones(3, bool)
    >>> weights = Communication().init(jax.random.key(0), hidden, everyone, everyone)
    >>> Communication().apply(weights, hidden, everyone, everyone).shape
    (3, 8)
    """

    average: bool = True
    zero_init: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, hidden: Array, alive: Array, talking: Array) -> Array:
        """hidden [..., A, H], alive and talking [..., A] -> [..., A, H]."""
        takes_part = (alive & talking)[..., None]
        sent = jnp.where(takes_part, hidden, 0)
        heard = jnp.where(takes_part, sent.sum(-2, keepdims=True) - sent, 0)
        if self.average:
            heard *= 1 / jnp.maximum(alive.sum(-1) - 1, 1)[..., None, None]
        return Linear(hidden.shape[-1], self.dtype, self.zero_init)(heard)
