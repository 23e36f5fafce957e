"""Advantage actor-critic: the synchronous form of A3C (Mnih et al. 2016, arXiv:1602.01783)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.actor_critic import ActorCritic
from jaxrl.errors import BadInput
from jaxrl.learning.fit import fit
from jaxrl.learning.learner import Learner, annealed
from jaxrl.learning.scaling import updates_scales
from jaxrl.learning.statistics import Scales, explained_variance
from jaxrl.losses.masking import masked_mean, standardized
from jaxrl.settings import inherited, traced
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


class A2C(ActorCritic):
    """Advantage actor-critic: one gradient step on each batch."""

    learning_rate: float = inherited(Learner, "learning_rate", 3e-3)
    rollout_length: int = inherited(Learner, "rollout_length", 16)
    anneal_learning_rate: bool = inherited(Learner, "anneal_learning_rate", True)
    value_weight: float = inherited(ActorCritic, "value_weight", 1.0)

    entropy_weight: float = traced(0.01, "The weight of the entropy bonus.", low=0)
    value_learning_rate: float | None = traced(
        None, "The value network's learning rate. With none, it uses learning_rate.", low=0
    )
    value_max_grad_norm: float | None = traced(
        None,
        "Clip the value network's gradient to this norm. With none, it uses max_grad_norm.",
        above=0,
    )

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        for name in ("value_learning_rate", "value_max_grad_norm"):
            if self.shared_network and getattr(self, name) is not None:
                raise BadInput(f"A shared network has one optimiser, so {name} must be none.")

    def optimizers(self, progress: ArrayLike = 0.0) -> optax.GradientTransformation:
        """Builds one optimiser per network, each with its own learning rate and clipping."""
        if self.shared_network:
            return self.make_optimizer(progress)
        value = self.make_optimizer(progress, self.value_learning_rate, self.value_max_grad_norm)
        return optax.partition(
            {"policy": self.make_optimizer(progress), "value": value},
            lambda params: {name: "value" if name == "value" else "policy" for name in params},
        )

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
        model, metrics = fit(
            loss,
            before,
            optimizers,
            trajectory,
            key=key,
            axis_name=axis_name,
            valid=lambda window: window.valid,
        )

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

    def loss(
        self,
        spec: Spec,
        entropy_weight: ArrayLike,
        axis_name: str | None,
        params: PyTree,
        trajectory: Trajectory,
    ) -> tuple[Array, Metrics]:
        """L = -mean(A log pi) + value_weight * mean((V - Q)^2) - entropy_weight * mean(H).

        A single forward pass gives both the targets and the gradient.
        """
        mask = trajectory.valid
        _, policy, values = self.unroll(spec, params, trajectory.start_memory, trajectory.steps)
        recorded = jax.lax.stop_gradient(values)
        log_probs = self.log_probs(policy, trajectory)
        trajectory = trajectory.replace(log_probs=jax.lax.stop_gradient(log_probs))
        advantages, returns, *metrics = self.advantages(trajectory, recorded)
        if self.standardize_advantages:
            advantages = standardized(advantages, mask, axis_name)
        policy_loss = losses.policy_gradient_loss(log_probs, advantages, mask=mask)
        value_loss = 2 * losses.value_loss(values[:-1], returns, mask=mask)
        entropy = masked_mean(policy.entropy()[:-1], mask)
        loss = policy_loss + self.value_weight * value_loss - entropy_weight * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "Q": masked_mean(returns, mask, axis_name),
            "vpreds": masked_mean(recorded[:-1], mask, axis_name),
            "explained_variance": explained_variance(recorded[:-1], returns, mask, axis_name),
            **dict(*metrics),
        }


def _mean_over_arrays(tree: PyTree) -> Array:
    """The mean of each array's mean, so that small arrays count as much as large ones."""
    return jnp.stack([x.mean() for x in jax.tree.leaves(tree)]).mean()
