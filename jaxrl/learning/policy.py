"""Acting by sampling from an `ActorCriticNetwork`, for agents with the settings of PPO's."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.distributions import Distribution
from jaxrl.errors import BadInput, unknown
from jaxrl.learning.scaling import ScalingLearner
from jaxrl.learning.teams import GLOBAL, is_central, members
from jaxrl.networks import state as module_state
from jaxrl.networks.heads import PolicyHead, ValueHead, policy_noise
from jaxrl.networks.memory import Core, empty_memory
from jaxrl.networks.own import as_torso
from jaxrl.networks.torsos import Torso, check_torso
from jaxrl.networks.towers import ActorCriticNetwork, Tower, without
from jaxrl.types import AgentState, PyTree, Scored, Spec, TimeStep, Trajectory

Unrolled = tuple[PyTree, Distribution, Array]


def check_network(agent: Any, spec: Spec) -> None:
    """Raises `BadInput` unless the agent's network settings suit each other and the environment."""
    check_torso(spec.obs, agent.torso)
    action = spec.action.continuous if isinstance(spec.action, spaces.Mixed) else spec.action
    if agent.squash and not (
        isinstance(action, spaces.Box) and np.isfinite([action.low, action.high]).all()
    ):
        raise BadInput(f"squash needs bounded Box actions, but they are {action}. Turn it off.")
    if is_central(agent) and spec.agents is None:
        raise BadInput("A central critic is for teams. For one agent's critic, use privileged.")
    if agent.shared_network and (hidden_from_actor(agent, spec) or agent.critic_module is not None):
        name = "privileged" if privileged_entries(agent, spec) else "critic_module"
        name = "critic central" if is_central(agent) else name
        raise BadInput(f"{name} needs a critic of its own. Turn shared_network off.")
    check_privileged(agent, spec)


def check_privileged(agent: Any, spec: Spec) -> None:
    if agent.privileged and not isinstance(spec.obs, dict):
        raise BadInput(f"privileged names entries of a dict, but the observation is {spec.obs}.")
    for name in agent.privileged:
        if name not in spec.obs:
            raise unknown("entry of the observation", name, spec.obs)
    if agent.privileged and not without(spec.obs, agent.privileged):
        raise BadInput("Every entry of the observation is privileged. Leave one for the actor.")


def privileged_entries(agent: Any, spec: Spec) -> tuple[str, ...]:
    """The entries of the observation that the agent or the environment keeps for the critic."""
    if not hasattr(agent, "privileged"):
        return ()
    return tuple(dict.fromkeys((*agent.privileged, *spec.constants.get("privileged", ()))))


def hidden_from_actor(agent: Any, spec: Spec) -> tuple[str, ...]:
    return privileged_entries(agent, spec) + (GLOBAL,) * is_central(agent)


def make_network(agent: Any, spec: Spec) -> ActorCriticNetwork:
    """The network that the agent's settings describe."""
    hidden, spec = hidden_from_actor(agent, spec), members(agent, spec).spec

    def tower(obs: PyTree, module: Any, head: nn.Module) -> Tower:
        sizes = agent.hidden_sizes, agent.activation, agent.torso, agent.precision
        torso = Torso(obs, *sizes) if module is None else as_torso(obs, module)
        return Tower(torso, Core(agent.memory, agent.memory_size, agent.precision), head)

    bounding = agent.squash, agent.precision, agent.scale_actions
    head = PolicyHead(spec.action, agent.deviation, *bounding)
    actor = tower(without(spec.obs, hidden), agent.module, head)
    critic: nn.Module = ValueHead(agent.precision)
    if not agent.shared_network:
        module = agent.module if agent.critic_module is None else agent.critic_module
        critic = tower(spec.obs, module, critic)
    return ActorCriticNetwork(actor, critic, hidden)


def make_memory(agent: Any) -> PyTree:
    """The actor's empty memory, and the critic's."""
    memory = empty_memory(agent.memory, agent.memory_size)
    return memory, () if agent.shared_network else memory


def make_params(network: nn.Module, memory: PyTree, spec: Spec, key: Array) -> PyTree:
    obs, first = spaces.zeros(spec.obs, 1), jnp.ones(1, bool)
    return module_state.init(network, key, memory, obs, first, None, 1.0)


def run_network(
    agent: Any, spec: Spec, params: PyTree, memory: PyTree, steps: TimeStep
) -> Unrolled:
    """The one way from raw observations to a policy and values."""
    obs = agent.inputs(params, steps.obs)
    inputs = memory, obs, steps.first, steps.action_mask, agent.initial_std
    memory, policy, values = module_state.apply(agent.network(spec), params, *inputs)
    return memory, policy, agent.outputs(params, values)


def sample_action(
    unroll: Callable[..., Unrolled],
    memory: PyTree,
    timestep: TimeStep,
    noise: Array,
    greedy: bool,
    scored: bool = False,
) -> tuple[Array, PyTree, PyTree]:
    """Records no value, so the compiler drops a feed-forward critic from the rollout."""
    memory, policy, _ = unroll(memory, jax.tree.map(lambda x: x[None], timestep))
    sample = policy.mode() if greedy else policy.perturbed(noise)
    extras = Scored(sample[0], policy.log_prob(sample)[0]) if scored else sample[0]
    return policy.action(sample)[0], memory, extras


def sample_log_probs(policy: Distribution, trajectory: Trajectory) -> Array:
    """[T, B]: the log-probabilities of the samples, from the policy at all T + 1 rows."""
    samples = trajectory.samples
    return policy.log_prob(jnp.concatenate([samples, samples[-1:]]))[:-1]


class PolicyLearner(ScalingLearner):
    """A subclass gives `network`, `initial_memory`, `init` and `learn`.

    The weights are `state.shared["model"].params`.
    """

    initial_std = 1.0  # of Box actions; a subclass may make it a setting

    def network(self, spec: Spec) -> ActorCriticNetwork:
        raise NotImplementedError

    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        return make_params(self.network(spec), self.initial_memory(spec), spec, key)

    def unroll(self, spec: Spec, params: PyTree, memory: PyTree, steps: TimeStep) -> Unrolled:
        """The memory after [T, ...] rows, and the policy and value at each."""
        return run_network(self, spec, params, memory, steps)

    def noise(self, spec: Spec, key: Array) -> Array:
        return policy_noise(spec.action, key)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        unroll = functools.partial(self.unroll, state.spec, state.shared["model"].params)
        return sample_action(unroll, memory, timestep, noise, greedy, self.acts_with_lag)
