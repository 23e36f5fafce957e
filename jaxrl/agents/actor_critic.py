"""The base classes of A2C, PPO and IMPALA: the network and its settings, acting, and GAE."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.distributions import Distribution, first_row
from jaxrl.errors import BadInput, unknown
from jaxrl.learning.scaling import ScalingLearner
from jaxrl.learning.teams import GLOBAL, Memory, TeamView
from jaxrl.learning.windows import window_gae
from jaxrl.networks import state as module_state
from jaxrl.networks import towers
from jaxrl.networks.heads import Deviation, OwnHead, PolicyHead, ValueHead, policy_noise
from jaxrl.networks.layers import Activation
from jaxrl.networks.memory import MemoryKind
from jaxrl.networks.own import as_torso
from jaxrl.networks.torsos import Torso, TorsoKind, check_torso
from jaxrl.networks.towers import ActorCriticNetwork, Features, Tower, without
from jaxrl.settings import opaque, static, traced
from jaxrl.types import (
    PRIVILEGED,
    AgentState,
    PyTree,
    Spec,
    TimeStep,
    Trajectory,
    WithLogProb,
)


class PolicyLearner(ScalingLearner):
    """An agent that samples its actions from an `ActorCriticNetwork`.

    The network's parameters are in `state.shared["model"]`. A subclass implements `network`,
    `initial_memory`, `init` and `learn`.
    """

    # The initial standard deviation of Box actions; a subclass may make it a setting.
    initial_std = 1.0

    def network(self, spec: Spec) -> ActorCriticNetwork:
        raise NotImplementedError

    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        row = spaces.zeros(self.member_spec(spec).obs, 1), jnp.ones(1, bool), None, 1.0
        return module_state.init(self.network(spec), key, self.member_memory(spec), *row)

    def unroll(
        self, spec: Spec, params: PyTree, memory: PyTree, steps: TimeStep
    ) -> tuple[PyTree, Distribution, Array]:
        """Runs the network over [T, ...] time steps.

        It returns the final memory, and the policy and the value at each time step.
        """
        rows = self.inputs(params, steps.obs), steps.first, steps.action_mask, self.initial_std
        memory, policy, values = module_state.apply(self.network(spec), params, memory, *rows)
        return memory, policy, self.outputs(params, values)

    def features(
        self, spec: Spec, params: PyTree, memory: PyTree, steps: TimeStep
    ) -> dict[str, Features]:
        """Returns the features at each time step, under the keys "policy" and "value".

        Each entry holds the outputs of the torso and of the recurrent core.
        """
        rows = self.inputs(params, steps.obs), steps.first
        return module_state.apply(self.network(spec), params, memory, *rows, method="encode")[1]

    def noise(self, spec: Spec, key: Array) -> PyTree:
        return policy_noise(spec.action, key)

    def _sample(self, policy: Any, noise: PyTree) -> Array:
        return policy.perturbed(noise)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Chooses an action.

        The value is not recorded, so the compiler removes a feed-forward critic from the rollout.
        """
        params, row = state.shared["model"].params, jax.tree.map(lambda x: x[None], timestep)
        memory, policy, _ = self.unroll(state.spec, params, memory, row)
        sample = policy.mode() if greedy else self._sample(policy, noise)
        extras: PyTree = sample[0]
        if self.acts_with_lag:
            extras = WithLogProb(extras, policy.log_prob(sample)[0])
        return policy.action(sample)[0], memory, extras

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Any, Array | None]:
        def one(memory: PyTree, row: TimeStep) -> Any:
            params, row = state.shared["model"].params, jax.tree.map(lambda x: x[None], row)
            _, policy, values = self.unroll(state.spec, params, memory, row)
            return first_row(policy), values[0]

        if state.spec.agents is None:
            return one(memory, timestep)
        return jax.vmap(one)(memory.own, self._team(state.spec).rows(timestep, memory.absent))

    def member_memory(self, spec: Spec) -> PyTree:
        """Returns the part of `initial_memory` that belongs to one agent of a team."""
        memory = self.initial_memory(spec)
        return memory if spec.agents is None else jax.tree.map(lambda x: x[0], memory.own)

    def member_spec(self, spec: Spec) -> Spec:
        """Returns the environment's spec as a single agent of a team sees it."""
        return spec if spec.agents is None else self._team(spec).spec

    @property
    def has_central_critic(self) -> bool:
        return False

    def _team(self, spec: Spec) -> TeamView:
        return TeamView(spec, self.has_central_critic)


class Towers(PolicyLearner):
    """An agent with a policy network and a value network.

    Each network has a torso that encodes the observation, an optional recurrent core, and an output
    head. In a team, each agent is treated as a separate environment, and all agents share the
    parameters.
    """

    torso: TorsoKind = static(
        "auto", "The encoder for image observations. With auto, it is chosen by the image size."
    )
    hidden_sizes: tuple[int, ...] = static((64, 64), "The widths of the dense layers.", low=1)
    activation: Activation = static("tanh", "The activation function of the dense layers.")
    memory: MemoryKind = static("none", "The type of recurrent layer that follows the encoder.")
    memory_size: int = static(64, "The width of the recurrent layer.", low=1)
    shared_network: bool = static(
        False, "Share the encoder and the recurrent layer between the policy and the critic."
    )
    deviation: Deviation = static(
        "learned",
        "For Box actions, whether the standard deviation is a learned parameter, depends on the "
        "state, or is fixed.",
    )
    initial_std: float = traced(1.2, "For Box actions, the initial standard deviation.", above=0)
    squash: bool = static(False, "Bound Box actions with tanh instead of clipping them.")
    scale_actions: bool = static(
        True, "Rescale Box actions so that the samples -1 and 1 map to the action bounds."
    )
    privileged: tuple[str, ...] = static(
        (), "The entries of a dict observation that only the critic sees."
    )

    # Custom parts of the network, which docs/how-to/network.md describes.
    module: Any = opaque(None)  # replaces the torso
    critic_module: Any = opaque(None)  # replaces the critic's torso, and overrides `module` there
    core: Any = opaque(None)  # replaces the recurrent core
    policy_head: Any = opaque(None)  # called with the action space to build the policy's head

    def check(self, spec: Spec, devices: int = 1) -> None:
        check_torso(spec.obs, self.torso)
        check_privileged(self, spec)
        action = spec.action.continuous if isinstance(spec.action, spaces.Mixed) else spec.action
        if self.squash and not is_bounded_box(action):
            raise BadInput(f"squash needs bounded Box actions, but they are {action}. Turn it off.")
        if isinstance(self.policy_head, nn.Module):
            raise BadInput("policy_head is called with the action space. Give the module's class.")
        if self.has_central_critic and spec.agents is None:
            raise BadInput("A central critic is for teams. For one agent's critic, use privileged.")
        if self.shared_network and (self._hidden(spec) or self.critic_module is not None):
            name = "privileged" if privileged_entries(self, spec) else "critic_module"
            name = "critic central" if self.has_central_critic else name
            raise BadInput(f"{name} needs a critic of its own. Turn shared_network off.")
        if spec.agents is not None and not isinstance(self.initial_memory(spec), Memory):
            raise BadInput(
                "On a multi-agent task, do not override initial_memory. Pass your recurrent layer "
                "as core= instead."
            )

    def network(self, spec: Spec) -> ActorCriticNetwork:
        bounding = self.squash, self.precision, self.scale_actions
        head: nn.Module = PolicyHead(spec.action, self.deviation, *bounding)
        if self.policy_head is not None:
            head = OwnHead(self.policy_head(spec.action))
        actor, critic = (trunk[:2] for trunk in self._trunks(spec))
        value: nn.Module = ValueHead(self.precision)
        value = value if self.shared_network else Tower(*critic, value)
        return ActorCriticNetwork(Tower(*actor, head), value, self._hidden(spec))

    def initial_memory(self, spec: Spec) -> PyTree:
        """Returns the initial recurrent states of the actor and the critic, as a pair."""
        actor, critic = (towers.initial_memory(*trunk) for trunk in self._trunks(spec))
        memory = actor, () if self.shared_network else critic
        return memory if spec.agents is None else self._team(spec).memory(memory)

    def seen(self, spec: Spec, window: Trajectory) -> Trajectory:
        return window if spec.agents is None else self._team(spec).window(window)

    def noise(self, spec: Spec, key: Array) -> PyTree:
        one = (
            functools.partial(super().noise, spec) if self.policy_head is None else lambda key: key
        )
        return one(key) if spec.agents is None else self._team(spec).noise(one, key)

    def _sample(self, policy: Any, noise: PyTree) -> Array:
        return policy.perturbed(noise) if self.policy_head is None else policy.sample(noise)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        one = functools.partial(super().act, state, greedy=greedy)
        if state.spec.agents is None:
            return one(memory, timestep, noise)
        return self._team(state.spec).act(one, memory, timestep, noise)

    def _trunks(self, spec: Spec) -> list[tuple[nn.Module, nn.Module | None, PyTree]]:
        """Returns (torso, core, observation spaces) for the actor and for the critic."""

        def trunk(obs: PyTree, module: Any) -> tuple[nn.Module, nn.Module | None, PyTree]:
            sizes = self.hidden_sizes, self.activation, self.torso, self.precision
            core = towers.make_core(self.memory, self.memory_size, self.precision, self.core)
            return Torso(obs, *sizes) if module is None else as_torso(obs, module), core, obs

        obs = self.member_spec(spec).obs
        of_critic = self.module if self.critic_module is None else self.critic_module
        return [trunk(without(obs, self._hidden(spec)), self.module), trunk(obs, of_critic)]

    def _hidden(self, spec: Spec) -> tuple[str, ...]:
        return privileged_entries(self, spec) + (GLOBAL,) * self.has_central_critic


class ActorCritic(Towers):
    """An agent that learns its policy from advantages, which its critic estimates."""

    gamma: float = traced(0.99, "The discount factor.", low=0, high=1)
    gae_lambda: float = traced(
        0.9,
        "The lambda of generalised advantage estimation (GAE). 1 gives n-step returns.",
        low=0,
        high=1,
    )
    value_weight: float = traced(
        0.5, "The weight of the critic's mean squared error in the loss.", low=0
    )
    standardize_advantages: bool = static(
        True, "Standardise the advantages of each rollout to mean 0 and variance 1."
    )
    anneal_entropy: bool = static(True, "Lower the entropy bonus linearly to 0 over the run.")

    def advantages(self, trajectory: Trajectory, values: Array) -> tuple[Any, ...]:
        """Returns [T, B] advantages and value targets by GAE, given the [T + 1, B] values.

        An override may return a third result: a dict of metrics, each a mean over
        `trajectory.valid`.
        """
        return window_gae(trajectory, values, self.gamma, self.gae_lambda)

    @staticmethod
    def log_probs(policy: Distribution, trajectory: Trajectory) -> Array:
        """Returns the samples' [T, B] log-probabilities, given the policy at T + 1 time steps."""
        # The last sample is repeated by a gather: on a GPU, XLA fails to compile a concatenation
        # that it has fused into a softmax (jax 0.10.2).
        rows = jnp.arange(len(trajectory.samples) + 1)
        return policy.log_prob(jnp.take(trajectory.samples, rows, 0, mode="clip"))[:-1]


def privileged_entries(agent: Any, spec: Spec) -> tuple[str, ...]:
    """Returns the observation entries that the agent or environment reserves for the critic."""
    if not hasattr(agent, "privileged"):
        return ()
    return tuple(dict.fromkeys((*agent.privileged, *spec.constants.get(PRIVILEGED, ()))))


def check_privileged(agent: Any, spec: Spec) -> None:
    if agent.privileged and not isinstance(spec.obs, dict):
        raise BadInput(f"privileged names entries of a dict, but the observation is {spec.obs}.")
    for name in agent.privileged:
        if name not in spec.obs:
            raise unknown("entry of the observation", name, spec.obs)
    if agent.privileged and not without(spec.obs, agent.privileged):
        raise BadInput("Every entry of the observation is privileged. Leave one for the actor.")


def is_bounded_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and bool(np.isfinite([space.low, space.high]).all())
