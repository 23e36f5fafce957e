"""The network of A2C and PPO: a policy and a value, on separate trunks or on one."""

from typing import Any

import flax.linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxrl.distributions import Distribution


class Tower(nn.Module):
    """A torso and a recurrent core, and the head that their weights are grouped with."""

    torso: nn.Module
    core: nn.Module
    head: nn.Module

    def __call__(
        self, memory: Any, obs: Any, first: Array, *to_head: Any
    ) -> tuple[Any, Array, Any]:
        memory, features = self.core(memory, self.torso(obs), first)
        return memory, features, self.head(features, *to_head)


class ActorCriticNetwork(nn.Module):
    """Its weights fall into "policy" and "value". `value` is a tower, or a head on the policy's."""

    policy: Tower
    value: nn.Module

    def __call__(
        self,
        memory: tuple[Any, Any],
        obs: Any,
        first: Array,
        action_mask: Array | None,
        initial_std: ArrayLike,
    ) -> tuple[tuple[Any, Any], Distribution, Array]:
        """Unrolls over [T, ...] rows. Without memory the leading axes are all alike."""
        policy_memory, value_memory = memory
        policy_memory, features, policy = self.policy(
            policy_memory, obs, first, action_mask, initial_std
        )
        if isinstance(self.value, Tower):
            value_memory, _, values = self.value(value_memory, obs, first)
        else:
            values = self.value(features)
        return (policy_memory, value_memory), policy, values
