"""The librarian: an LSTM controller that composes a network from a library of modules."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.actor_critic import PolicyLearner
from jaxrl.agents.librarian.networks import ActionEmbedding
from jaxrl.errors import BadInput
from jaxrl.learning.fit import fit
from jaxrl.learning.learner import Learner
from jaxrl.learning.scaling import updates_scales
from jaxrl.learning.windows import device_shares, window_gae
from jaxrl.losses.masking import masked_mean
from jaxrl.networks.heads import PolicyHead, ValueHead
from jaxrl.networks.memory import Core, empty_memory
from jaxrl.networks.towers import ActorCriticNetwork, Tower
from jaxrl.settings import inherited, static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, Trajectory


class Librarian(PolicyLearner):
    """An LSTM controller that composes a network from a library, with its accuracy as reward.

    The controller sees only its own previous choice, and never the data. No gradient passes between
    it and the modules.
    """

    learning_rate: float = inherited(Learner, "learning_rate", 0.01)
    num_envs: int = inherited(Learner, "num_envs", 32)
    rollout_length: int = static(
        1,
        "The number of steps in each environment between updates, rounded up to whole episodes.",
        low=1,
    )
    max_grad_norm: float | None = inherited(Learner, "max_grad_norm", 40.0)
    gamma: float = traced(
        0.99, "The discount factor. Discounting favours short compositions.", low=0, high=1
    )
    gae_lambda: float = traced(
        1.0,
        "The lambda of generalised advantage estimation (GAE). 1 gives the return minus the value.",
        low=0,
        high=1,
    )
    entropy_weight: float = traced(0.01, "The weight of the entropy bonus.", low=0)
    value_weight: float = traced(
        0.25, "The weight of the critic's squared error in the loss.", low=0
    )
    embedding_size: int = static(128, "The width of the previous action's embedding.", low=1)
    learn_embedding: bool = static(False, "Train the embedding instead of leaving it random.")
    memory_size: int = static(128, "The width of the LSTM.", low=1)

    def check(self, spec: Spec, devices: int = 1) -> None:
        if "modules" not in spec.constants:
            raise BadInput(
                "The librarian needs a library of modules, but this environment has none. Use "
                "ModuleLibrary-frozen, ModuleLibrary-trainable or your own, or else ppo or a2c."
            )

    def batch_shape(self, spec: Spec) -> tuple[int, int]:
        rows = _episode_rows(spec)
        return -(-self.rollout_length // rows) * rows, self.num_envs

    def network(self, spec: Spec) -> ActorCriticNetwork:
        embedding = ActionEmbedding(self.embedding_size, self.learn_embedding)
        lstm = Core("lstm", self.memory_size, self.precision, forget_bias=0.0)
        policy = PolicyHead(spec.action, dtype=self.precision)
        return ActorCriticNetwork(Tower(embedding, lstm, policy), ValueHead(self.precision))

    def init(self, spec: Spec, key: Array) -> AgentState:
        params = self.initial_params(spec, key)
        return AgentState(spec, {"model": self.new_model(spec, params, self.make_optimizer())})

    def initial_memory(self, spec: Spec) -> PyTree:
        return empty_memory("lstm", self.memory_size), ()

    @updates_scales
    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        loss = functools.partial(self.loss, state.spec, axis_name)
        optimizer = self.make_optimizer(progress)
        model, metrics = fit(
            loss, state.shared["model"], optimizer, self.scaled(trajectory), axis_name=axis_name
        )
        return state.replace(shared={"model": model}), metrics

    def loss(
        self, spec: Spec, axis_name: str | None, params: PyTree, trajectory: Trajectory
    ) -> tuple[Array, Metrics]:
        """L = sum_t (-A log pi - entropy_weight * H + value_weight * (R - V)^2), per episode."""
        mask = trajectory.valid
        _, policy, values = self.unroll(spec, params, trajectory.start_memory, trajectory.before)
        # A rollout ends on a padding step, whose value is never used, so any value will do.
        padded = jnp.concatenate([values, values[:1]])
        advantages, _ = window_gae(trajectory, padded, self.gamma, self.gae_lambda)
        _, returns = window_gae(trajectory, padded, self.gamma, 1.0)
        entropies = policy.entropy()
        loss = losses.controller_loss(
            policy.log_prob(trajectory.action),
            entropies,
            values,
            advantages,
            returns,
            entropy_weight=self.entropy_weight,
            value_weight=self.value_weight,
            mask=mask,
        )
        episodes_in_column = len(mask) // _episode_rows(spec)
        means = {
            "value_loss": masked_mean((returns - values) ** 2, mask),
            "entropy": masked_mean(entropies, mask),
        }
        return loss / episodes_in_column, device_shares(means, trajectory, axis_name)


def _episode_rows(spec: Spec) -> int:
    """The number of time steps in a padded episode: one for each choice, plus the final one."""
    return (spec.horizon or 0) + 1
