"""Advantage actor-critic: the synchronous form of A3C (Mnih et al. 2016, arXiv:1602.01783)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.ppo import PPO
from jaxrl.distributions import Distribution
from jaxrl.errors import BadInput
from jaxrl.learning import policy as acting
from jaxrl.learning.fit import Optimizer, device_share, fit
from jaxrl.learning.learner import annealed, with_metrics
from jaxrl.learning.scales import Scales
from jaxrl.learning.scaling import updates_scales
from jaxrl.learning.statistics import explained_variance
from jaxrl.learning.windows import device_shares, window_gae
from jaxrl.losses.masking import masked_mean, standardized
from jaxrl.networks.heads import Deviation
from jaxrl.networks.layers import Activation
from jaxrl.networks.memory import MemoryKind
from jaxrl.networks.torsos import TorsoKind
from jaxrl.networks.towers import ActorCriticNetwork
from jaxrl.settings import inherited, static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, Trajectory


class RecentEpisodes(NamedTuple):
    """The returns and lengths of the last ten episodes, oldest first. Unused slots are zero."""

    returns: Array
    lengths: Array

    def update(self, trajectory: Trajectory, axis_name: str | None) -> "RecentEpisodes":
        episodes = trajectory.episodes
        new = jnp.where(trajectory.ended, jnp.stack([episodes["return"], episodes["length"]]), 0)
        if axis_name is not None:
            new = jax.lax.all_gather(new, axis_name, axis=2, tiled=True)
        rows = jnp.concatenate([jnp.stack(self), new.reshape(2, -1)], axis=1)
        order = jnp.arange(rows.shape[1], dtype=jnp.float32)
        latest = jax.lax.top_k(jnp.where(rows[1] > 0, order, -1), len(self.returns))[1]
        return RecentEpisodes(*rows[:, latest[::-1]])


class A2C(acting.PolicyLearner):
    """Advantage actor-critic: one gradient step on each batch."""

    learning_rate: float = inherited(PPO, "learning_rate", 3e-3)
    num_envs: int = inherited(PPO, "num_envs", 16)
    anneal_learning_rate: bool = inherited(PPO, "anneal_learning_rate")
    rollout_length: int = inherited(PPO, "rollout_length", 16)
    gamma: float = inherited(PPO, "gamma", 0.99)
    gae_lambda: float = inherited(PPO, "gae_lambda", 0.9)
    entropy_weight: float = traced(0.01, "The weight of the entropy bonus.", low=0)
    value_weight: float = inherited(PPO, "value_weight", 1.0)
    standardize_advantages: bool = inherited(PPO, "standardize_advantages")

    torso: TorsoKind = inherited(PPO, "torso")
    hidden_sizes: tuple[int, ...] = inherited(PPO, "hidden_sizes")
    activation: Activation = inherited(PPO, "activation")
    memory: MemoryKind = inherited(PPO, "memory")
    memory_size: int = inherited(PPO, "memory_size")
    shared_network: bool = inherited(PPO, "shared_network")
    deviation: Deviation = inherited(PPO, "deviation")
    initial_std: float = inherited(PPO, "initial_std")
    squash: bool = inherited(PPO, "squash")
    module: Any = inherited(PPO, "module")
    privileged: tuple[str, ...] = inherited(PPO, "privileged")
    critic_module: Any = inherited(PPO, "critic_module")
    scale_actions: bool = inherited(PPO, "scale_actions")

    value_learning_rate: float | None = traced(
        None, "The value network's step size; none uses learning_rate.", low=0
    )
    value_max_grad_norm: float | None = traced(
        None, "The value network's gradient limit; none uses max_grad_norm.", above=0
    )
    anneal_entropy: bool = static(True, "Lower the entropy bonus linearly to 0 over the run.")

    def check(self, spec: Spec, devices: int = 1) -> None:
        acting.check_network(self, spec)
        for name in ("value_learning_rate", "value_max_grad_norm"):
            if self.shared_network and getattr(self, name) is not None:
                raise BadInput(f"A shared network has one optimiser, so {name} must be none.")

    def network(self, spec: Spec) -> ActorCriticNetwork:
        return acting.make_network(self, spec)

    def initial_memory(self, spec: Spec) -> PyTree:
        return acting.make_memory(self)

    def optimizers(self, progress: ArrayLike = 0.0) -> Optimizer:
        """One for each network, so that each has its own rate and is clipped apart."""
        if self.shared_network:
            return self.make_optimizer(progress)
        value = self.make_optimizer(progress, self.value_learning_rate, self.value_max_grad_norm)
        return {"policy": self.make_optimizer(progress), "value": value}

    def init(self, spec: Spec, key: Array) -> AgentState:
        model = self.new_model(spec, self.initial_params(spec, key), self.optimizers())
        recent = RecentEpisodes(*jnp.zeros((2, 10), jnp.float32))
        return AgentState(spec, {"model": model, "recent": recent})

    def unit(self, scales: Scales) -> ArrayLike:
        return scales.return_unit(self.gamma)

    @updates_scales
    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        trajectory = self.scaled(trajectory)
        frac = 1 - jnp.asarray(progress, jnp.float32)
        entropy_weight = annealed(self.entropy_weight, progress, self.anneal_entropy)
        loss = functools.partial(self.loss, state.spec, entropy_weight, axis_name)
        before = state.shared["model"]
        optimizers = self.optimizers(progress)
        model, metrics = fit(loss, before, optimizers, trajectory, key=key, axis_name=axis_name)

        recent = state.shared["recent"].update(trajectory, axis_name)
        policy, value = model.params["policy"], model.params["value"]
        change = jax.tree.map(lambda new, old: jnp.abs(new - old), policy, before.params["policy"])
        diagnostics = {
            "frac": frac,
            "step_size": _mean_over_arrays(change),
            "policy_net_weight": _mean_over_arrays(policy),
            "value_net_weight": _mean_over_arrays(value),
            "vqdiff": metrics["value_loss"],
            "ma_ep_ret": recent.returns.mean(where=recent.lengths > 0),
            "ma_ep_len": recent.lengths.mean(where=recent.lengths > 0),
            "mean_rew_step": masked_mean(trajectory.after.reward, trajectory.valid, axis_name),
        }
        return state.replace(shared={"model": model, "recent": recent}), metrics | diagnostics

    @staticmethod
    def log_probs(policy: Distribution, trajectory: Trajectory) -> Array:
        """[T, B]: the log-probabilities of the samples, from the policy at all T + 1 rows."""
        return acting.sample_log_probs(policy, trajectory)

    def advantages(self, trajectory: Trajectory, values: Array) -> tuple[Array, Array]:
        """As `PPO.advantages`."""
        return window_gae(trajectory, values, self.gamma, self.gae_lambda)

    def _targets(self, trajectory: Trajectory, values: Array, log_probs: Array) -> Any:
        return self.advantages(trajectory, values)

    def loss(
        self,
        spec: Spec,
        entropy_weight: ArrayLike,
        axis_name: str | None,
        params: PyTree,
        trajectory: Trajectory,
    ) -> tuple[Array, Metrics]:
        """L = -mean(A log pi) + value_weight * mean((V - Q)^2) - entropy_weight * mean(H).

        One pass gives both the targets and the gradient.
        """
        mask = trajectory.valid
        _, policy, values = self.unroll(spec, params, trajectory.start_memory, trajectory.steps)
        recorded = jax.lax.stop_gradient(values)
        log_probs = self.log_probs(policy, trajectory)
        targets = self._targets(trajectory, recorded, jax.lax.stop_gradient(log_probs))
        advantages, returns, own = with_metrics(targets, 2)
        if self.standardize_advantages:
            advantages = standardized(advantages, mask, axis_name)
        policy_loss = losses.policy_gradient_loss(log_probs, advantages, mask=mask)
        value_loss = 2 * losses.value_loss(values[:-1], returns, mask=mask)
        entropy = masked_mean(policy.entropy()[:-1], mask)
        loss = policy_loss + self.value_weight * value_loss - entropy_weight * entropy
        share = device_share(mask, axis_name)
        return share * loss, {
            "policy_loss": share * policy_loss,
            "value_loss": share * value_loss,
            "entropy": share * entropy,
            "Q": masked_mean(returns, mask, axis_name),
            "vpreds": masked_mean(recorded[:-1], mask, axis_name),
            "explained_variance": explained_variance(recorded[:-1], returns, mask, axis_name),
            **(device_shares(own, trajectory, axis_name) if own else {}),
        }


def _mean_over_arrays(tree: PyTree) -> Array:
    """The mean of each array's mean, so that small arrays count as much as large ones."""
    return jnp.stack([x.mean() for x in jax.tree.leaves(tree)]).mean()
