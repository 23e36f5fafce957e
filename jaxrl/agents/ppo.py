"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.actor_critic import ActorCritic
from jaxrl.learning.fit import Model, check_divides, device_share, fit
from jaxrl.learning.statistics import RunningMoments, explained_variance
from jaxrl.losses.masking import masked_mean, standardized
from jaxrl.settings import static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory


class Batch(NamedTuple):
    """[T, B] rows with memory; without, all rows on one axis."""

    steps: TimeStep
    samples: Array
    valid: Array
    log_probs: Array
    values: Array
    advantages: Array
    targets: Array
    memory: PyTree  # [1, B]


class PPO(ActorCritic):
    """Proximal policy optimisation: several epochs on each batch, with a clipped objective."""

    epochs: int = static(4, "Passes over each batch.", low=1)
    minibatches: int = static(4, "Optimiser steps in each pass.", low=1)
    clip: float = traced(0.2, "How far the probability ratio may move from 1.", low=0)
    value_clip: float | None = traced(None, "How far a value may move, or none.", above=0)
    target_kl: float | None = traced(
        None, "End an update once the approximate KL exceeds this, or none.", above=0
    )
    value_target: Literal["gae", "one-step"] = static("gae", "What the critic regresses on.")
    standardize_targets: bool = static(
        False, "The critic predicts returns standardised by their running statistics."
    )
    recompute_advantages: bool = static(
        False, "In each minibatch, take the advantage as target minus current value."
    )

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        envs = self.num_envs // devices
        each = " on each device" if devices > 1 else ""
        if self.memory == "none":
            rows = f"rows{each} ({envs} environments x {self.rollout_length} steps)"
            check_divides(envs * self.rollout_length, rows, self.minibatches, "minibatches")
        else:
            whole = f"environments{each}, which memory keeps whole,"
            check_divides(envs, whole, self.minibatches, "minibatches")

    def init(self, spec: Spec, key: Array) -> AgentState:
        model = Model.create(self.initial_params(spec, key), self.make_optimizer())
        return AgentState(spec, {"model": model, "returns": RunningMoments.create()})

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        batch, returns = self.batch(state, trajectory, axis_name)
        explained = explained_variance(batch.values, batch.targets, batch.valid, axis_name)
        if self.memory == "none":
            batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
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
            whole=type(self).loss is not PPO.loss,  # another loss may be no plain mean
        )
        state = state.replace(shared={"model": model, "returns": returns})
        return state, {**metrics, "explained_variance": explained}

    def batch(
        self, state: AgentState, trajectory: Trajectory, axis_name: str | None
    ) -> tuple[Batch, RunningMoments]:
        """Scores the window with the weights that acted, and computes what stays fixed."""
        returns, valid, after = state.shared["returns"], trajectory.valid, trajectory.after
        _, policy, outputs = self.unroll(
            state.spec, state.shared["model"].params, trajectory.start_memory, trajectory.steps
        )
        values = returns.mean + returns.std * outputs if self.standardize_targets else outputs
        advantages, targets = self.advantages(trajectory, values)
        if self.value_target == "one-step":
            targets = losses.n_step_returns(
                after.reward, values[1:], after.terminated, after.last, gamma=self.gamma, n=1
            )
        if self.standardize_targets:
            returns = returns.update(targets, valid, axis_name)
            targets = returns.normalize(targets)
        if self.standardize_advantages:
            advantages = standardized(advantages, valid, axis_name)
        # Each minibatch gathers all that is here, so what the loss does not read is left out.
        unused = ["reward", "last", "terminated"] + ["first"] * (self.memory == "none")
        batch = Batch(
            steps=trajectory.before.replace(**dict.fromkeys(unused), stats={}, labels={}),
            samples=trajectory.extras,
            valid=valid,
            log_probs=self.log_probs(policy, trajectory),
            values=outputs[:-1],
            advantages=advantages,
            targets=targets,
            memory=jax.tree.map(lambda x: x[None], trajectory.start_memory),
        )
        return batch, returns

    def loss(
        self, spec: Spec, axis_name: str | None, params: PyTree, batch: Batch
    ) -> tuple[Array, Metrics]:
        """L = L_clip + value_weight * mean((V - y)^2) - entropy_weight * mean(H)."""
        mask, memory = batch.valid, jax.tree.map(lambda x: x[0], batch.memory)
        _, policy, values = self.unroll(spec, params, memory, batch.steps)
        log_probs, advantages = policy.log_prob(batch.samples), batch.advantages
        if self.recompute_advantages:
            advantages = batch.targets - jax.lax.stop_gradient(values)
            if self.standardize_advantages:
                advantages = standardized(advantages, mask, axis_name)
        policy_loss = losses.ppo_clip_loss(
            log_probs, batch.log_probs, advantages, clip=self.clip, mask=mask
        )
        value_loss = 2 * losses.value_loss(
            values, batch.targets, old_values=batch.values, clip=self.value_clip, mask=mask
        )
        log_ratio = jax.lax.stop_gradient(log_probs) - batch.log_probs
        excess = jnp.exp(log_ratio) - 1
        rows = jnp.stack([policy.entropy(), excess - log_ratio, jnp.abs(excess) > self.clip])
        entropy, approx_kl, clip_fraction = jax.vmap(masked_mean, (0, None))(rows, mask)
        loss = policy_loss + self.value_weight * value_loss - self.entropy_weight * entropy
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl,
            "clip_fraction": clip_fraction,
        }
        share = device_share(mask, axis_name) if self.recompute_advantages else 1
        return jax.tree.map(lambda x: share * x, (loss, metrics))
