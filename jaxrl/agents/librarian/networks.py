"""The controller's embedding of its previous action."""

import flax.linen as nn
import jax
from jax import Array


class ActionEmbedding(nn.Module):
    """[..., actions] one-hot -> [..., size], from a standard normal table. Zeros stay zeros."""

    size: int
    learned: bool

    @nn.compact
    def __call__(self, action: Array) -> Array:
        table = self.param("table", nn.initializers.normal(1.0), (action.shape[-1], self.size))
        return action @ (table if self.learned else jax.lax.stop_gradient(table))
