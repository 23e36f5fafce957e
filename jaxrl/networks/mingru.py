"""minGRU (Feng et al. 2024, arXiv:2410.01201): a recurrent layer that needs no loop over time."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.networks.layers import Dense
from jaxrl.tuning.scans import linear_recurrence

_BIASES = 1.0, -4.0  # the range of the update gates' biases, for spans of 1 to 55 steps
_GAIN = 2.0  # compensates for an average being smaller than its terms


class MinGRU(nn.Module):
    """Stacked layers of h[t] = (1 - z[t]) h[t - 1] + z[t] c[t], as a core for `core=`.

    The gate z and the candidate c depend only on the layer's input, so the recurrence is linear. At
    the start of an episode z is 1. Each layer adds h[t - 1] to its input, which already holds the
    current step. If it added h[t] instead, it would hardly learn to recall the input of one
    particular earlier step.
    """

    size: int
    layers: int = 2
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def initialize_carry(self, key: Array, input_shape: tuple[int, ...]) -> tuple[Array, ...]:
        return (jnp.zeros(self.size, jnp.float32),) * self.layers

    @nn.compact
    def __call__(
        self, memory: tuple[Array, ...], x: Array, first: Array
    ) -> tuple[tuple[Array, ...], Array]:
        """memory, x [T, features], first [T] -> memory, [T, size]."""
        if x.shape[-1] != self.size:
            x = Dense(self.size, 1.0, self.dtype)(x)
        latest = []
        for start in memory:
            gates = Dense(2 * self.size, 1.0, self.dtype)(x).astype(jnp.float32)
            update, candidate = jnp.split(gates, 2, -1)
            update = nn.sigmoid(update + jnp.linspace(*_BIASES, self.size))
            decay = jnp.where(first[:, None], 0, 1 - update)
            hidden = linear_recurrence(start, decay, (1 - decay) * candidate)
            previous = jnp.concatenate([start[None], hidden[:-1]])
            x += _GAIN * jnp.where(first[:, None], 0, previous)
            latest.append(hidden[-1])
        return tuple(latest), x
