"""The network of A2C and PPO: a policy and a value, on separate trunks or on one."""

from typing import Any

import flax.linen as nn
import jax
from jax import Array
from jax.typing import ArrayLike

from jaxrl.distributions import Distribution
from jaxrl.networks.memory import Core
from jaxrl.networks.torsos import Torso
from jaxrl.tuning import columns, towers


def without(obs: Any, names: tuple[str, ...]) -> Any:
    """An observation, or its spaces, less these entries."""
    return {name: part for name, part in obs.items() if name not in names} if names else obs


class Tower(nn.Module):
    """A torso and a recurrent core, and the head that their weights are grouped with."""

    torso: nn.Module
    core: nn.Module
    head: nn.Module

    def __call__(
        self, memory: Any, obs: Any, first: Array, *to_head: Any
    ) -> tuple[Any, Array, Any]:
        memory, features = self.encode(memory, obs, first)
        return memory, features, self.head(features, *to_head)

    def encode(self, memory: Any, obs: Any, first: Array) -> tuple[Any, Array]:
        return self.core(memory, self.torso(obs), first)

    def trunk_variables(self) -> dict[str, Any]:
        params = self.variables["params"]
        return {"params": {name: params[name] for name in params if name != "head"}}


class ActorCriticNetwork(nn.Module):
    """Its weights fall into "policy" and "value". `value` is a tower, or a head on the policy's."""

    policy: Tower
    value: nn.Module
    privileged: tuple[str, ...] = ()  # the entries of the observation that the policy never sees

    def __call__(
        self,
        memory: tuple[Any, Any],
        obs: Any,
        first: Array,
        action_mask: Array | None,
        initial_std: ArrayLike,
    ) -> tuple[tuple[Any, Any], Distribution, Array]:
        """Unrolls over [T, ...] rows. Without memory the leading axes are all alike."""
        widths, recurrent = self._dense_widths(), bool(jax.tree.leaves(memory))
        with columns.if_small(None if recurrent else widths):
            rows = sum(x.size for x in jax.tree.leaves(obs)) // widths[0] if widths else 0
            if widths and self._has_twins() and towers.pairs(rows, widths[0], recurrent):
                return self._paired(memory, obs, first, action_mask, initial_std)
            policy_memory, value_memory = memory
            policy_memory, features, policy = self.policy(
                policy_memory, without(obs, self.privileged), first, action_mask, initial_std
            )
            if isinstance(self.value, Tower):
                value_memory, _, values = self.value(value_memory, obs, first)
            else:
                values = self.value(features)
            return (policy_memory, value_memory), policy, values

    @nn.nowrap
    def _paired(self, memory: tuple[Any, Any], obs: Any, first: Array, *to_head: Any) -> Any:
        critic: Any = self.value
        tower = self.policy.unbind()[0]
        (policy_memory, features), (value_memory, value_features) = towers.paired(
            lambda each: tower.apply(*each, obs, first, method=Tower.encode),
            (self.policy.trunk_variables(), memory[0]),
            (critic.trunk_variables(), memory[1]),
        )
        policy = self.policy.head(features, *to_head)
        return (policy_memory, value_memory), policy, critic.head(value_features)

    @nn.nowrap
    def _dense_widths(self) -> tuple[int, ...] | None:
        """The inputs and layers of the torsos, if they are our own and have no convolution."""
        torso = self.value.torso if isinstance(self.value, Tower) else self.policy.torso
        if type(torso) is not Torso or type(self.policy.torso) is not Torso:
            return None
        return None if self.is_initializing() else torso.dense_widths()

    @nn.nowrap
    def _has_twins(self) -> bool:
        parts: Any = self.policy, self.value
        if {type(part) for part in parts} != {Tower} or type(self.policy.core) is not Core:
            return False
        policy, value = (
            [part.clone(name=None) for part in (tower.torso, tower.core)] for tower in parts
        )
        return policy == value and bool(self.policy.trunk_variables()["params"])
