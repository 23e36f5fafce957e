"""The Intrinsic Curiosity Module: an encoder, an inverse model and a forward model."""

from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.networks.heads import PolicyHead
from jaxrl.networks.layers import ACTIVATIONS, Activation, Conv, Dense
from jaxrl.networks.torsos import Torso, as_floats, as_image, torso_for
from jaxrl.spaces import Box, Mixed, Space

EncoderKind = Literal["auto", "mlp", "identity"]


class Encoder(nn.Module):
    """The encoder phi: the paper's four convolutions for images, and dense layers otherwise."""

    spaces: Any
    kind: EncoderKind
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        features, flat_spaces, flat = [], [], []
        for space, x in zip(jax.tree.leaves(self.spaces), jax.tree.leaves(obs), strict=True):
            if self.kind == "auto" and torso_for(space, "auto") != "mlp":
                x = as_image(space, as_floats(space, x))
                for _ in range(4):
                    x = nn.elu(Conv(32, 3, 2, "SAME", gain=1.0)(x))
                features.append(x.reshape(*x.shape[:-3], -1))
            else:
                flat_spaces.append(space)
                flat.append(x)
        if flat:
            sizes = () if self.kind == "identity" else self.sizes
            features.append(Torso(tuple(flat_spaces), sizes, "elu", "mlp")(flat))
        return jnp.concatenate(features, -1)


class Predictions(NamedTuple):
    """The curiosity module's outputs for [...] transitions."""

    log_probs: Array  # [...]; of the action taken, by the inverse model
    predicted: Array  # [..., features]; by the forward model
    next_features: Array  # [..., features]


class CuriosityNetwork(nn.Module):
    """The encoder, the inverse model and the forward model.

    With `detach`, the gradient of the forward model's error does not reach the encoder.
    """

    encoder: Encoder
    action_space: Space
    hidden_size: int
    activation: Activation
    detach: bool

    @nn.compact
    def __call__(self, obs: Any, action: Array, next_obs: Any) -> Predictions:
        def hidden(name: str, *inputs: Array) -> Array:
            x = Dense(self.hidden_size, name=f"{name}_hidden")(jnp.concatenate(inputs, -1))
            return ACTIVATIONS[self.activation](x)

        space = self.action_space
        if isinstance(space, Mixed):
            choices, numbers = jnp.split(action, space.discrete.shape, -1)
            numbers = _unit_scaled(space.continuous, numbers)
            encoded = jnp.concatenate([as_floats(space.discrete, jnp.int32(choices)), numbers], -1)
            action = jnp.concatenate([choices, numbers], -1)
        elif isinstance(space, Box):
            action = encoded = _unit_scaled(space, action)
        else:
            encoded = as_floats(space, action)
        features, next_features = self.encoder(obs), self.encoder(next_obs)
        guess = PolicyHead(space, "fixed", name="inverse")(
            hidden("inverse", features, next_features)
        )
        if self.detach:
            features, next_features = jax.lax.stop_gradient((features, next_features))
        predicted = Dense(features.shape[-1], 1.0, name="forward")(
            hidden("forward", features, encoded)
        )
        return Predictions(guess.log_prob(action), predicted, next_features)


def _unit_scaled(space: Box, action: Array) -> Array:
    """Flattens actions to [..., entries], and maps the bounded entries to [-1, 1]."""
    bounded = np.isfinite(space.low) & np.isfinite(space.high) & (space.low < space.high)
    low, high = np.where(bounded, space.low, -1), np.where(bounded, space.high, 1)
    scaled = (2 * action - (low + high)) / (high - low)
    return scaled.reshape(*action.shape[: action.ndim - len(space.shape)], -1)
