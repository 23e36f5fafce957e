"""The base of agents that act by sampling from an `ActorCriticNetwork`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.distributions import Distribution
from jaxrl.errors import BadInput
from jaxrl.learning.learner import Learner
from jaxrl.networks.actor_critic import ActorCriticNetwork
from jaxrl.networks.heads import policy_noise
from jaxrl.types import AgentState, PyTree, Spec, TimeStep


class PolicyLearner(Learner):
    """A subclass gives `network`, `initial_memory`, `init` and `learn`.

    The weights are `state.shared["model"].params`.
    """

    initial_std = 1.0  # of Box actions; a subclass may make it a setting

    def network(self, spec: Spec) -> ActorCriticNetwork:
        raise NotImplementedError

    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        inputs = self.initial_memory(spec), spaces.zeros(spec.obs, 1), jnp.ones(1, bool), None, 1.0
        variables = self.network(spec).init(key, *inputs)
        if others := sorted(set(variables) - {"params"}):
            raise BadInput(
                f"The module may hold only parameters, but it has {others}. Remove them."
            )
        return variables["params"]

    def unroll(
        self, spec: Spec, params: PyTree, memory: PyTree, steps: TimeStep
    ) -> tuple[PyTree, Distribution, Array]:
        """The memory after [T, ...] rows, and the policy and value at each."""
        inputs = memory, steps.obs, steps.first, steps.action_mask, self.initial_std
        outputs: Any = self.network(spec).apply({"params": params}, *inputs)
        return outputs

    def noise(self, spec: Spec, key: Array) -> Array:
        return policy_noise(spec.action, key)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, Array]:
        """Records only the sample, so the compiler drops a feed-forward critic from the rollout."""
        row = jax.tree.map(lambda x: x[None], timestep)
        memory, policy, _ = self.unroll(state.spec, state.shared["model"].params, memory, row)
        sample = policy.mode() if greedy else policy.perturbed(noise)
        return policy.action(sample)[0], memory, sample[0]
