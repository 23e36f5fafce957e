"""What A2C and PPO share: their settings, networks and advantages."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.distributions import Distribution
from jaxrl.errors import BadInput
from jaxrl.learning.policy import PolicyLearner
from jaxrl.learning.windows import window_gae
from jaxrl.networks.actor_critic import ActorCriticNetwork, Tower
from jaxrl.networks.heads import Deviation, PolicyHead, ValueHead
from jaxrl.networks.layers import Activation
from jaxrl.networks.memory import Core, MemoryKind, empty_memory
from jaxrl.networks.torsos import OwnTorso, Torso, TorsoKind, check_torso
from jaxrl.settings import opaque, static, traced
from jaxrl.types import PyTree, Spec, Trajectory


class ActorCritic(PolicyLearner):
    """A policy and a value function. The weights are `state.shared["model"].params`."""

    gamma: float = traced(0.99, "The discount.", low=0, high=1)
    gae_lambda: float = traced(0.95, "GAE's trace decay; 1 gives n-step returns.", low=0, high=1)
    entropy_weight: float = traced(0.01, "The weight of the entropy bonus.", low=0)
    value_weight: float = traced(0.5, "The weight of the value's mean squared error.", low=0)
    standardize_advantages: bool = static(True, "Give each batch's advantages mean 0, variance 1.")
    torso: TorsoKind = static("auto", "What encodes images; auto goes by their size.")
    hidden_sizes: tuple[int, ...] = static((64, 64), "The widths of the dense layers.", low=1)
    activation: Activation = static("tanh", "The nonlinearity of the dense layers.")
    memory: MemoryKind = static("none", "The recurrent core after the torso.")
    memory_size: int = static(64, "The width of the recurrent core.", low=1)
    shared_network: bool = static(False, "Put policy and value on one torso and core.")
    deviation: Deviation = static(
        "learned", "Box actions: the deviation is a weight, depends on the state, or is fixed."
    )
    initial_std: float = traced(1.0, "Box actions: the deviation at the start.", above=0)
    squash: bool = static(False, "Box actions: bound them with tanh instead of clipping.")
    # Replaces the torso. It maps float observations with one batch axis to [batch, features].
    module: nn.Module | None = opaque(None)

    def check(self, spec: Spec, devices: int = 1) -> None:
        check_torso(spec.obs, self.torso)
        action = spec.action
        if self.squash and not (
            isinstance(action, spaces.Box) and np.isfinite([action.low, action.high]).all()
        ):
            raise BadInput(f"squash needs bounded Box actions, but they are {action}. Turn it off.")

    def network(self, spec: Spec) -> ActorCriticNetwork:
        def tower(head: nn.Module) -> Tower:
            torso: nn.Module = (
                Torso(spec.obs, self.hidden_sizes, self.activation, self.torso, self.precision)
                if self.module is None
                else OwnTorso(spec.obs, self.module.clone(_deep_clone=True))
            )
            return Tower(torso, Core(self.memory, self.memory_size, self.precision), head)

        policy = tower(PolicyHead(spec.action, self.deviation, self.squash, self.precision))
        value = ValueHead(self.precision)
        return ActorCriticNetwork(policy, value if self.shared_network else tower(value))

    def initial_memory(self, spec: Spec) -> PyTree:
        memory = empty_memory(self.memory, self.memory_size)
        return memory, () if self.shared_network else memory

    @staticmethod
    def log_probs(policy: Distribution, trajectory: Trajectory) -> Array:
        """[T, B]: the log-probabilities of the samples, from the policy at all T + 1 rows."""
        samples = trajectory.extras
        return policy.log_prob(jnp.concatenate([samples, samples[-1:]]))[:-1]

    def advantages(self, trajectory: Trajectory, values: Array) -> tuple[Array, Array]:
        """[T, B] advantages and value targets, from the values at all T + 1 rows."""
        return window_gae(trajectory, values, self.gamma, self.gae_lambda)
