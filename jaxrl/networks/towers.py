"""The network of an actor-critic: torso -> core -> head, for the policy and for the value."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxrl import spaces
from jaxrl.distributions import Distribution
from jaxrl.errors import BadInput
from jaxrl.networks.memory import Core, MemoryKind, OwnCore, empty_memory, initial_carry
from jaxrl.networks.mingru import MinGRU
from jaxrl.networks.torsos import Torso
from jaxrl.tuning import layers as fast


class Features(NamedTuple):
    """The features that a tower computes before its head. Without memory the two are equal."""

    torso: Array
    core: Array


class Tower(nn.Module):
    """One network: a torso, an optional recurrent core and a head, with parameters grouped."""

    torso: nn.Module
    core: nn.Module | None
    head: nn.Module

    def __call__(
        self, memory: Any, obs: Any, first: Array, *to_head: Any
    ) -> tuple[Any, Array, Any]:
        memory, features = self.encode(memory, obs, first)
        return memory, features.core, self.head(features.core, *to_head)

    def encode(self, memory: Any, obs: Any, first: Array) -> tuple[Any, Features]:
        x = self.torso(obs)
        memory, y = (memory, x) if self.core is None else self.core(memory, x, first)
        return memory, Features(x, y)


class ActorCriticNetwork(nn.Module):
    """A policy and a value function, with parameters under "policy" and "value".

    `value` is either a separate tower or a head on the policy's features.
    """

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
        """Runs over [T, ...] time steps. Without memory, all leading axes are batch axes."""
        memory, features = self.encode(memory, obs, first)
        policy = self.policy.head(features["policy"].core, action_mask, initial_std)
        value_head = self.value.head if isinstance(self.value, Tower) else self.value
        return memory, policy, value_head(features["value"].core)

    def encode(
        self, memory: tuple[Any, Any], obs: Any, first: Array
    ) -> tuple[tuple[Any, Any], dict[str, Features]]:
        """Returns the new memory, and the features that each of the two heads receives."""
        if fast.pairs(first.size, self.policy.core is not None) and self._has_twins():
            tower = self.policy.unbind()[0]
            actor, critic = fast.paired(
                lambda each: tower.apply(*each, obs, first, method=Tower.encode),
                (_below_the_head(self.policy), memory[0]),
                (_below_the_head(self.value), memory[1]),
            )
        else:
            actor = self.policy.encode(memory[0], without(obs, self.privileged), first)
            is_apart = isinstance(self.value, Tower)
            critic = self.value.encode(memory[1], obs, first) if is_apart else (memory[1], actor[1])
        return (actor[0], critic[0]), {"policy": actor[1], "value": critic[1]}

    @nn.nowrap
    def _has_twins(self) -> bool:
        """Whether the two towers are made of the same built-in parts."""
        towers: Any = self.policy, self.value
        if self.is_initializing() or {type(tower) for tower in towers} != {Tower}:
            return False
        cores = [t.core.module if type(t.core) is OwnCore else t.core for t in towers]
        pairs = zip(towers, cores, strict=True)
        actor, critic = ([x and x.clone(name=None) for x in (t.torso, core)] for t, core in pairs)
        is_built_in = type(actor[0]) is Torso and type(actor[1]) in (Core, MinGRU, type(None))
        return is_built_in and actor == critic and bool(_below_the_head(self.policy)["params"])


def make_core(kind: MemoryKind, size: int, dtype: DTypeLike, own: Any) -> nn.Module | None:
    """The core that an agent's settings `memory`, `memory_size` and `core` describe."""
    if own is None and kind == "mingru":
        return OwnCore(MinGRU(size, dtype=dtype))
    if own is None:
        return None if kind == "none" else Core(kind, size, dtype)  # type: ignore[arg-type]
    if not (isinstance(own, nn.Module) and hasattr(own, "initialize_carry")):
        raise BadInput(
            "core must be a linen module that has `initialize_carry`, as in core=nn.GRUCell(32)."
        )
    if kind != "none":
        raise BadInput(f"core takes the place of memory, which is {kind}. Set memory to none.")
    return OwnCore(own.clone(_deep_clone=True))


def initial_memory(torso: nn.Module, core: nn.Module | None, obs: Any) -> Any:
    """Returns one environment's initial memory for a core from `make_core`.

    `obs` holds the spaces of the torso's input.
    """
    if not isinstance(core, OwnCore):
        return () if core is None else empty_memory(core.kind, core.size)
    features = jax.eval_shape(torso.init_with_output, jax.random.key(0), spaces.zeros(obs, 1))[0]
    return initial_carry(core.module, features.shape[-1])


def without(obs: Any, names: tuple[str, ...]) -> Any:
    """Returns an observation, or its spaces, without the named entries."""
    return {name: part for name, part in obs.items() if name not in names} if names else obs


def _below_the_head(tower: nn.Module) -> dict[str, Any]:
    return {"params": without(tower.variables["params"], ("head",))}
