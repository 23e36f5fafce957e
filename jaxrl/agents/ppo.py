"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347).

The methods follow the paper: the clipped objective is its equation 7, the loss its equation 9, the
advantages its equation 11, and `learn` its algorithm. To change PPO, subclass it and override
`advantages`, `policy_loss`, `value_loss`, `loss` or `update_rule`.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.actor_critic import ActorCritic
from jaxrl.distributions import Distribution
from jaxrl.errors import BadInput
from jaxrl.learning.fit import fit
from jaxrl.learning.learner import Learner, annealed
from jaxrl.learning.scaling import SCALES, updates_scales
from jaxrl.learning.statistics import RunningMoments, Scales, explained_variance
from jaxrl.learning.windows import check_minibatches, minibatched, window_means
from jaxrl.losses.masking import masked_mean, standardized
from jaxrl.networks.torsos import is_small_grid
from jaxrl.settings import inherited, static, traced
from jaxrl.spaces import Discrete
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory

__all__ = ["PPO", "Batch"]


class Batch(NamedTuple):
    """The training data of one update, which stays fixed over all its epochs.

    For a recurrent network the arrays are [T, B]. Otherwise both axes are flattened into one.
    """

    steps: TimeStep  # the time steps on which the actions were taken
    samples: Array  # the actions, before any clipping or squashing
    valid: Array
    log_probs: Array  # of `samples`, under the parameters that collected the rollout
    values: Array  # the critic's outputs before the update
    advantages: Array
    targets: Array  # the critic's regression targets
    memory: PyTree  # [1, B]
    metrics: Metrics | None = None  # the metrics that `advantages` returned; None in a minibatch

    @property
    def start_memory(self) -> PyTree:
        """[B]: the recurrent state from which to unroll the network over `steps`."""
        return jax.tree.map(lambda x: x[0], self.memory)


class PPO(ActorCritic):
    """Proximal policy optimisation: several epochs on each batch, with a clipped objective.

    The network's parameters are in `state.shared["model"].params`.
    """

    learning_rate: float = inherited(Learner, "learning_rate", 2e-3)
    num_envs: int = inherited(Learner, "num_envs", 32)
    rollout_length: int = inherited(Learner, "rollout_length", 32)
    anneal_learning_rate: bool = inherited(Learner, "anneal_learning_rate", True)
    gamma: float = inherited(ActorCritic, "gamma", 0.995)
    gae_lambda: float = inherited(ActorCritic, "gae_lambda", 0.85)

    entropy_weight: float | None = traced(
        None,
        "The weight of the entropy bonus. With none it is 0.01, or 0.25 for discrete actions on a "
        "small grid.",
        low=0,
    )
    epochs: int = static(4, "The number of passes over each rollout.", low=1)
    minibatches: int = static(
        4, "The number of minibatches, and so of optimiser steps, in each epoch.", low=1
    )
    clip: float = traced(
        0.2, "The clip range: how far the probability ratio may move from 1.", low=0
    )
    value_clip: float | None = traced(
        None, "The clip range of the value loss, or none for no value clipping.", above=0
    )
    target_kl: float | None = traced(
        None,
        "Stop an update early once the approximate KL divergence exceeds this, or none for no "
        "limit.",
        above=0,
    )
    value_target: Literal["gae", "one-step"] = static(
        "gae", "The critic's target: the GAE return or the one-step return."
    )
    standardize_targets: bool = static(
        True, "Train the critic on returns that are standardised by their running statistics."
    )
    recompute_advantages: bool = static(
        False, "Recompute the advantage in each minibatch, as the target minus the current value."
    )
    critic: Literal["own", "central"] = static(
        "own",
        "In a team, whether the critic sees its own agent's observation (IPPO) or everything "
        "(MAPPO).",
    )
    overlap: bool = static(
        False,
        "Act with the previous update's parameters, so that environments outside JAX can step "
        "while the agent learns.",
    )

    def policy_loss(self, policy: Distribution, batch: Batch) -> Array:
        """The clipped objective, -mean(min(rho A, clip(rho) A)).

        rho is the ratio of the new probability to the old one. An override must return a mean over
        `batch.valid`. It may instead return a pair: that loss, and a dict of such means to log.
        """
        log_probs = policy.log_prob(batch.samples)
        return losses.ppo_clip_loss(
            log_probs, batch.log_probs, batch.advantages, clip=self.clip, mask=batch.valid
        )

    def value_loss(self, values: Array, batch: Batch) -> Array:
        """The critic's loss, mean((V - y)^2). An override may add metrics, as in `policy_loss`."""
        return 2 * losses.value_loss(
            values, batch.targets, old_values=batch.values, clip=self.value_clip, mask=batch.valid
        )

    def loss(
        self, spec: Spec, axis_name: str | None, params: PyTree, batch: Batch
    ) -> tuple[Array, Metrics]:
        """L = policy_loss + value_weight * value_loss - entropy_weight * mean(H)."""
        _, policy, values = self.unroll(spec, params, batch.start_memory, batch.steps)
        if self.recompute_advantages:
            advantages = batch.targets - jax.lax.stop_gradient(values)
            if self.standardize_advantages:
                advantages = standardized(advantages, batch.valid, axis_name)
            batch = batch._replace(advantages=advantages)
        policy_loss, of_policy = _loss_and_metrics(self.policy_loss(policy, batch))
        value_loss, of_value = _loss_and_metrics(self.value_loss(values, batch))
        log_ratio = jax.lax.stop_gradient(policy.log_prob(batch.samples)) - batch.log_probs
        excess = jnp.exp(log_ratio) - 1
        rows = jnp.stack([policy.entropy(), excess - log_ratio, jnp.abs(excess) > self.clip])
        entropy, approx_kl, clip_fraction = jax.vmap(masked_mean, (0, None))(rows, batch.valid)
        bonus = self.entropy_weight_at(spec, 0.0) * entropy  # `learn` has already annealed it
        return policy_loss + self.value_weight * value_loss - bonus, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl,
            "clip_fraction": clip_fraction,
            **of_policy,
            **of_value,
        }

    def entropy_weight_at(self, spec: Spec, progress: ArrayLike) -> ArrayLike:
        """Returns the weight of the entropy bonus at this point of the run.

        The default is higher on a small grid, where a policy with little entropy soon settles on
        one sequence of moves.
        """
        weight = self.entropy_weight
        if weight is None:
            is_game = is_small_grid(spec.obs) and isinstance(spec.action, Discrete)
            weight = 0.25 if is_game else 0.01
        return annealed(weight, progress, self.anneal_entropy)

    def batch(
        self, state: AgentState, trajectory: Trajectory, axis_name: str | None
    ) -> tuple[Batch, RunningMoments]:
        """Computes the advantages and the rest of the `Batch`, with the pre-update parameters."""
        returns, valid, after = state.shared["returns"], trajectory.valid, trajectory.after
        _, policy, outputs = self.unroll(
            state.spec, state.shared["model"].params, trajectory.start_memory, trajectory.steps
        )
        values = returns.mean + returns.std * outputs if self.standardize_targets else outputs
        advantages, targets, *metrics = self.advantages(trajectory, values)
        if self.value_target == "one-step":
            targets = losses.n_step_returns(
                after.reward, values[1:], after.terminated, after.last, gamma=self.gamma, n=1
            )
        if self.standardize_targets:
            returns = returns.update(targets, valid, axis_name)
            targets = returns.normalize(targets)
        if self.standardize_advantages:
            advantages = standardized(advantages, valid, axis_name)
        recorded = trajectory.acting_log_probs
        batch = Batch(
            steps=trajectory.before,
            samples=trajectory.samples,
            valid=valid,
            log_probs=self.log_probs(policy, trajectory) if recorded is None else recorded,
            values=outputs[:-1],
            advantages=advantages,
            targets=targets,
            memory=jax.tree.map(lambda x: x[None], trajectory.start_memory),
            metrics=window_means(dict(*metrics), trajectory, axis_name),
        )
        return batch, returns

    @updates_scales
    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        self = self.replace(entropy_weight=self.entropy_weight_at(state.spec, progress))
        trajectory = self.scaled(self.seen(state.spec, trajectory))
        batch, returns = self.batch(state, trajectory, axis_name)
        explained = explained_variance(batch.values, batch.targets, batch.valid, axis_name)
        figures = {"explained_variance": explained, **(batch.metrics or {})}
        batch, axis = minibatched(batch._replace(metrics=None), batch.memory)
        limit = self.target_kl
        model, metrics = fit(
            functools.partial(self.loss, state.spec, axis_name),
            state.shared["model"],
            self.make_optimizer(progress),
            batch,
            key=key,
            epochs=self.epochs,
            minibatches=self.minibatches,
            axis=axis,
            axis_name=axis_name,
            stop=None if limit is None else lambda metrics: metrics["approx_kl"] > limit,
            valid=lambda minibatch: minibatch.valid,
        )
        return state.replace(shared={"model": model, "returns": returns}), metrics | figures

    def init(self, spec: Spec, key: Array) -> AgentState:
        params = self.initial_params(spec, key)
        model = self.new_model(self.member_spec(spec), params, self.make_optimizer())
        return AgentState(spec, {"model": model, "returns": RunningMoments.create()})

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Distribution, Array | None]:
        policy, value = super().policy_and_value(state, memory, timestep)
        if self.standardize_targets and SCALES not in state.shared["model"].params:
            value = state.shared["returns"].mean + state.shared["returns"].std * value
        return policy, value

    def new_scales(self, spec: Spec) -> Scales | None:
        scales = super().new_scales(spec)
        if scales is None or not self.standardize_targets:
            return scales
        return scales._replace(returns=RunningMoments.create())

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        check_minibatches(self, spec, devices, self.member_memory(spec))
        alone = self.num_envs * (spec.agents or 1) * self.rollout_length == self.minibatches
        if alone and self.recompute_advantages and self.standardize_advantages:
            raise BadInput(
                "A minibatch of one step has no standardised advantage. Use fewer minibatches."
            )

    @property
    def acts_with_lag(self) -> bool:
        return self.overlap

    @property
    def plays_teams(self) -> bool:
        return True

    @property
    def has_central_critic(self) -> bool:
        return self.critic == "central"


def _loss_and_metrics(result: Any) -> tuple[Array, Metrics]:
    return result if isinstance(result, tuple) else (result, {})
