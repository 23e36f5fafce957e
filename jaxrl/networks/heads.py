"""Heads, which turn features into an action distribution or a value, in float32."""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxrl.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Joint,
    MultiCategorical,
    Perturbable,
)
from jaxrl.networks.layers import Dense
from jaxrl.spaces import Box, Discrete, Mixed, MultiDiscrete, Space

Deviation = Literal["learned", "state", "fixed"]


def policy_noise(space: Space, key: Array) -> Array:
    """Draws the noise for one sample, to pass to `perturbed` of a `PolicyHead`'s distribution."""
    if isinstance(space, Mixed):
        parts: tuple[Space, ...] = space.discrete, space.continuous
        return jnp.concatenate(list(map(policy_noise, parts, jax.random.split(key))))
    if isinstance(space, Box):
        return jax.random.normal(key, (math.prod(space.shape),), jnp.float32)
    return jax.random.gumbel(key, (space.choices,), jnp.float32)


def categorical(
    space: Discrete | MultiDiscrete, logits: Array, action_mask: Array | None
) -> Perturbable:
    """Builds the distribution over the allowed actions from [..., space.choices] logits."""
    joined = Categorical(logits).masked(action_mask)
    if isinstance(space, Discrete):
        return joined
    return MultiCategorical.split(joined.logits, space.sizes)


class PolicyHead(nn.Module):
    """Maps features to the action distribution that suits the action space."""

    space: Space
    deviation: Deviation = "learned"
    squash: bool = False
    dtype: DTypeLike = jnp.float32
    stretch: bool = False

    @nn.compact
    def __call__(
        self, x: Array, action_mask: Array | None = None, initial_std: ArrayLike = 1.0
    ) -> Perturbable:
        def outputs(size: int, name: str) -> Array:
            return Dense(size, 0.01, self.dtype, name=name)(x).astype(jnp.float32)

        def discrete(space: Discrete | MultiDiscrete) -> Any:
            return categorical(space, outputs(space.choices, "logits"), action_mask)

        def continuous(space: Box) -> Gaussian:
            size = math.prod(space.shape)
            mean = outputs(size, "mean")
            log_std = jnp.broadcast_to(jnp.log(initial_std), mean.shape)
            if self.deviation == "learned":
                log_std += self.param("log_std", nn.initializers.zeros, (size,))
            elif self.deviation == "state":
                log_std += jnp.clip(outputs(size, "log_std"), -10, 2)
            return Gaussian(mean, log_std, space.low, space.high, self.squash, self.stretch)

        if isinstance(space := self.space, Mixed):
            return Joint(discrete(space.discrete), continuous(space.continuous))
        return continuous(space) if isinstance(space, Box) else discrete(space)


class OwnHead(nn.Module):
    """Wraps a custom head, which maps the features and the action mask to a `Distribution`."""

    module: nn.Module

    def __call__(self, x: Array, action_mask: Array | None, initial_std: ArrayLike) -> Distribution:
        return self.module(x, action_mask)


class ValueHead(nn.Module):
    """Maps [..., features] to value estimates [...]."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return Dense(1, 1.0, self.dtype)(x)[..., 0].astype(jnp.float32)
