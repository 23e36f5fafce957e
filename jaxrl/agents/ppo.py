"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347).

To change it, override one of `advantages`, `policy_loss`, `value_loss`, `loss` and `update_rule`.
On a team these see each agent as an environment of its own.
"""

import functools
from dataclasses import KW_ONLY
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.distributions import Distribution
from jaxrl.errors import BadInput
from jaxrl.learning import policy as acting
from jaxrl.learning.fit import device_share, fit
from jaxrl.learning.learner import Learner, annealed, overrides, redeclares, with_metrics
from jaxrl.learning.scales import Scales
from jaxrl.learning.scaling import ScalingLearner, updates_scales
from jaxrl.learning.statistics import RunningMoments, explained_variance
from jaxrl.learning.teams import members
from jaxrl.learning.windows import check_minibatches, window_gae, window_means
from jaxrl.losses.masking import masked_mean, standardized
from jaxrl.networks.heads import Deviation, policy_noise
from jaxrl.networks.layers import Activation
from jaxrl.networks.memory import MemoryKind
from jaxrl.networks.torsos import TorsoKind, is_small_grid
from jaxrl.networks.towers import ActorCriticNetwork
from jaxrl.settings import inherited, opaque, static, traced
from jaxrl.spaces import Discrete
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory

__all__ = ["PPO", "Batch"]


class Batch(NamedTuple):
    """What stays fixed during an update: [T, B] rows with memory; without, all rows on one axis."""

    steps: TimeStep  # the rows that were acted on
    samples: Array  # the actions, before any clipping or squashing
    valid: Array
    log_probs: Array  # of the samples, by the weights that acted
    values: Array  # by the weights before the update
    advantages: Array
    targets: Array  # of the values
    memory: PyTree  # [1, B]
    metrics: Metrics | None = None  # from `advantages`; none in a minibatch


class PPO(ScalingLearner):
    """Proximal policy optimisation: several epochs on each batch, with a clipped objective.

    The weights are `state.shared["model"].params`.
    """

    learning_rate: float = inherited(Learner, "learning_rate", 2e-3)
    num_envs: int = inherited(Learner, "num_envs", 32)
    rollout_length: int = inherited(Learner, "rollout_length", 32)
    anneal_learning_rate: bool = inherited(Learner, "anneal_learning_rate", True)

    gamma: float = traced(0.995, "The discount.", low=0, high=1)
    gae_lambda: float = traced(0.85, "GAE's trace decay; 1 gives n-step returns.", low=0, high=1)
    entropy_weight: float | None = traced(
        None, "The weight of the entropy bonus; none is 0.01, but 0.25 on a small grid.", low=0
    )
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
    initial_std: float = traced(1.2, "Box actions: the deviation at the start.", above=0)
    squash: bool = static(False, "Box actions: bound them with tanh instead of clipping.")
    module: Any = opaque(None)  # replaces the torso: see `networks.own`

    epochs: int = static(4, "Passes over each batch.", low=1)
    minibatches: int = static(4, "Optimiser steps in each pass.", low=1)
    clip: float = traced(0.2, "How far the probability ratio may move from 1.", low=0)
    value_clip: float | None = traced(None, "How far a value may move, or none.", above=0)
    target_kl: float | None = traced(
        None, "End an update once the approximate KL exceeds this, or none.", above=0
    )
    value_target: Literal["gae", "one-step"] = static("gae", "What the critic regresses on.")
    standardize_targets: bool = static(
        True, "The critic predicts returns standardised by their running statistics."
    )
    recompute_advantages: bool = static(
        False, "In each minibatch, take the advantage as target minus current value."
    )

    _: KW_ONLY
    anneal_entropy: bool = static(True, "Lower the entropy bonus linearly to 0 over the run.")
    scale_actions: bool = static(True, "Box actions: stretch samples from -1 to 1 over the bounds.")
    privileged: tuple[str, ...] = static((), "Entries of the observation for the critic alone.")
    critic_module: Any = opaque(None)  # replaces the critic's torso, in place of `module`
    critic: Literal["own", "central"] = static(
        "own", "On a team, the critic sees what its agent does (IPPO), or everything (MAPPO)."
    )
    overlap: bool = static(
        False, "Act one update behind, so that host environments can step during learning."
    )

    @property
    def acts_with_lag(self) -> bool:
        return not redeclares(self, PPO, "overlap") and self.overlap

    @property
    def plays_teams(self) -> bool:
        return True

    def check(self, spec: Spec, devices: int = 1) -> None:
        acting.check_network(self, spec)
        check_minibatches(self, spec, devices)
        alone = self.num_envs * (spec.agents or 1) * self.rollout_length == self.minibatches
        if alone and self.recompute_advantages and self.standardize_advantages:
            raise BadInput("A minibatch of one step has no standardised advantage. Use fewer.")

    def init(self, spec: Spec, key: Array) -> AgentState:
        params = self.initial_params(spec, key)
        model = self.new_model(members(self, spec).spec, params, self.make_optimizer())
        return AgentState(spec, {"model": model, "returns": RunningMoments.create()})

    def new_scales(self, spec: Spec) -> Scales | None:
        scales = super().new_scales(spec)
        if scales is None or not self.standardize_targets:
            return scales
        return scales._replace(returns=RunningMoments.create())

    def network(self, spec: Spec) -> ActorCriticNetwork:
        return acting.make_network(self, spec)

    def initial_memory(self, spec: Spec) -> PyTree:
        return members(self, spec).memory(acting.make_memory(self))

    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        memory = self.initial_memory(spec) if spec.agents is None else acting.make_memory(self)
        return acting.make_params(self.network(spec), memory, members(self, spec).spec, key)

    def unroll(
        self, spec: Spec, params: PyTree, memory: PyTree, steps: TimeStep
    ) -> tuple[PyTree, Distribution, Array]:
        """The memory after [T, ...] rows, and the policy and value at each."""
        return acting.run_network(self, spec, params, memory, steps)

    def noise(self, spec: Spec, key: Array) -> Array:
        return members(self, spec).noise(functools.partial(policy_noise, spec.action), key)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        unroll = functools.partial(self.unroll, state.spec, state.shared["model"].params)
        one = functools.partial(
            acting.sample_action, unroll, greedy=greedy, scored=self.acts_with_lag
        )
        return members(self, state.spec).act(one, memory, timestep, noise)

    def seen(self, spec: Spec, window: Trajectory) -> Trajectory:
        return members(self, spec).window(window)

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
        batch = batch._replace(metrics=None)
        if self.memory == "none":
            batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)
        limit = self.target_kl
        model, metrics = fit(
            functools.partial(self.loss, state.spec, axis_name),
            state.shared["model"],
            self.make_optimizer(progress),
            batch,
            key=key,
            epochs=self.epochs,
            minibatches=self.minibatches,
            axis=0 if self.memory == "none" else 1,
            axis_name=axis_name,
            stop=None if limit is None else lambda metrics: metrics["approx_kl"] > limit,
            # Advantages that are standardised in each minibatch need it whole.
            valid=None if self.recompute_advantages else lambda minibatch: minibatch.valid,
            whole=self._runs_own_code,
        )
        return state.replace(shared={"model": model, "returns": returns}), metrics | figures

    def entropy_weight_at(self, spec: Spec, progress: ArrayLike) -> ArrayLike:
        """On a grid, a policy with little entropy soon settles on one sequence of moves."""
        weight = self.entropy_weight
        if weight is None:
            is_game = is_small_grid(spec.obs) and isinstance(spec.action, Discrete)
            weight = 0.25 if is_game else 0.01
        return annealed(weight, progress, self.anneal_entropy)

    def batch(
        self, state: AgentState, trajectory: Trajectory, axis_name: str | None
    ) -> tuple[Batch, RunningMoments]:
        """Scores the window with the weights before the update, and computes what stays fixed."""
        returns, valid, after = state.shared["returns"], trajectory.valid, trajectory.after
        _, policy, outputs = self.unroll(
            state.spec, state.shared["model"].params, trajectory.start_memory, trajectory.steps
        )
        values = returns.mean + returns.std * outputs if self.standardize_targets else outputs
        advantages, targets, metrics = with_metrics(self.advantages(trajectory, values), 2)
        if self.value_target == "one-step":
            targets = losses.n_step_returns(
                after.reward, values[1:], after.terminated, after.last, gamma=self.gamma, n=1
            )
        if self.standardize_targets:
            returns = returns.update(targets, valid, axis_name)
            targets = returns.normalize(targets)
        if self.standardize_advantages:
            advantages = standardized(advantages, valid, axis_name)
        steps, recorded = trajectory.before, trajectory.acting_log_probs
        if not self._runs_own_code:  # each minibatch would gather what our loss never reads
            unused = ["reward", "last", "terminated"] + ["first"] * (self.memory == "none")
            steps = steps.replace(**dict.fromkeys(unused), stats={}, labels={})
        batch = Batch(
            steps=steps,
            samples=trajectory.samples,
            valid=valid,
            log_probs=self.log_probs(policy, trajectory) if recorded is None else recorded,
            values=outputs[:-1],
            advantages=advantages,
            targets=targets,
            memory=jax.tree.map(lambda x: x[None], trajectory.start_memory),
            metrics=window_means(metrics, trajectory, axis_name) or None,
        )
        return batch, returns

    @staticmethod
    def log_probs(policy: Distribution, trajectory: Trajectory) -> Array:
        """[T, B]: the log-probabilities of the samples, from the policy at all T + 1 rows."""
        return acting.sample_log_probs(policy, trajectory)

    def advantages(self, trajectory: Trajectory, values: Array) -> tuple[Array, Array]:
        """[T, B] advantages and value targets, from the values at all T + 1 rows.

        An override may add a third result: metrics, as means over `trajectory.valid`.
        """
        return window_gae(trajectory, values, self.gamma, self.gae_lambda)

    def loss(
        self, spec: Spec, axis_name: str | None, params: PyTree, batch: Batch
    ) -> tuple[Array, Metrics]:
        """L = policy_loss + value_weight * value_loss - entropy_weight * mean(H)."""
        mask, memory = batch.valid, jax.tree.map(lambda x: x[0], batch.memory)
        _, policy, values = self.unroll(spec, params, memory, batch.steps)
        if self.recompute_advantages:
            advantages = batch.targets - jax.lax.stop_gradient(values)
            if self.standardize_advantages:
                advantages = standardized(advantages, mask, axis_name)
            batch = batch._replace(advantages=advantages)
        policy_loss, of_policy = with_metrics(self.policy_loss(policy, batch))
        value_loss, of_value = with_metrics(self.value_loss(values, batch))
        log_ratio = jax.lax.stop_gradient(policy.log_prob(batch.samples)) - batch.log_probs
        excess = jnp.exp(log_ratio) - 1
        rows = jnp.stack([policy.entropy(), excess - log_ratio, jnp.abs(excess) > self.clip])
        entropy, approx_kl, clip_fraction = jax.vmap(masked_mean, (0, None))(rows, mask)
        bonus = self.entropy_weight_at(spec, 0.0) * entropy  # `learn` has annealed the weight
        loss = policy_loss + self.value_weight * value_loss - bonus
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl,
            "clip_fraction": clip_fraction,
        }
        share = device_share(mask, axis_name) if self.recompute_advantages else 1
        return jax.tree.map(lambda x: share * x, (loss, metrics | of_policy | of_value))

    def policy_loss(self, policy: Distribution, batch: Batch) -> Array:
        """-mean(min(rho A, clip(rho) A)), where rho is the ratio of new to old probability.

        An override returns a mean over `batch.valid`, or that and a dict of such means to log.
        """
        log_probs = policy.log_prob(batch.samples)
        return losses.ppo_clip_loss(
            log_probs, batch.log_probs, batch.advantages, clip=self.clip, mask=batch.valid
        )

    def value_loss(self, values: Array, batch: Batch) -> Array:
        """mean((V - y)^2). An override returns what one of `policy_loss` does."""
        return 2 * losses.value_loss(
            values, batch.targets, old_values=batch.values, clip=self.value_clip, mask=batch.valid
        )

    @property
    def _runs_own_code(self) -> bool:
        """Whether a user's code sees the minibatches, which must then be whole and complete."""
        methods = "learn", "batch", "loss", "policy_loss", "value_loss", "unroll", "network"
        has_module = self.module is not None or self.critic_module is not None
        return has_module or overrides(self, PPO, *methods)
