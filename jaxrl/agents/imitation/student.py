"""What behaviour cloning and DAgger share: fitting PPO's policy network to a teacher's actions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.agents.actor_critic import Towers
from jaxrl.distributions import Gaussian, Joint
from jaxrl.errors import BadInput
from jaxrl.learning.fit import fit
from jaxrl.learning.learner import Learner
from jaxrl.learning.windows import check_minibatches, minibatched
from jaxrl.losses.masking import masked_mean
from jaxrl.networks.heads import Deviation
from jaxrl.settings import inherited, static
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep


class Lesson(NamedTuple):
    """[T, B] rows with the teacher's action for each."""

    steps: TimeStep  # a row that is `last` teaches nothing
    actions: Array  # float32
    memory: PyTree  # [1, B]; the student's, before the first row


class Student(Towers):
    """It has PPO's network, so that `init_from` can hand its policy to PPO. No critic is trained.

    The deviation of Box actions is fixed by default. Fitted to a teacher that never varies, it
    would shrink to 0, and leave PPO nothing to explore with.
    """

    learning_rate: float = inherited(Learner, "learning_rate", 5e-3)
    num_envs: int = inherited(Learner, "num_envs", 32)
    rollout_length: int = inherited(Learner, "rollout_length", 16)
    anneal_learning_rate: bool = inherited(Learner, "anneal_learning_rate", True)
    deviation: Deviation = inherited(Towers, "deviation", "fixed")
    initial_std: float = inherited(Towers, "initial_std", 0.3)

    epochs: int = static(4, "Passes over each batch.", low=1)
    minibatches: int = static(4, "Optimiser steps in each pass.", low=1)

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        check_minibatches(self, spec, devices, self.initial_memory(spec))
        if self.policy_head is not None and isinstance(spec.action, spaces.Box | spaces.Mixed):
            raise BadInput("A policy_head of your own can imitate only discrete actions.")

    def init(self, spec: Spec, key: Array) -> AgentState:
        model = self.new_model(spec, self.initial_params(spec, key), self.make_optimizer())
        return AgentState(spec, {"model": model})

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Any, None]:
        return super().policy_and_value(state, memory, timestep)[0], None

    def loss(self, spec: Spec, params: PyTree, lesson: Lesson) -> tuple[Array, Metrics]:
        """L = -mean(log pi(a*)), for the teacher's actions a*."""
        memory = jax.tree.map(lambda x: x[0], lesson.memory)
        policy, valid = self.unroll(spec, params, memory, lesson.steps)[1], ~lesson.steps.last
        if isinstance(policy, Gaussian | Joint):
            samples = policy.sample_of(lesson.actions)
        else:
            samples = lesson.actions.astype(jnp.int32)
        # An action that is no choice is NaN, which the divergence guard then reports.
        is_known = jnp.isfinite(lesson.actions).reshape(*valid.shape, -1).all(-1)
        loss = -masked_mean(jnp.where(is_known, policy.log_prob(samples), jnp.nan), valid)
        errors = (policy.mode() - samples).reshape(*valid.shape, -1)
        if isinstance(policy, Gaussian | Joint):
            return loss, {"action_error": masked_mean(jnp.abs(errors).mean(-1), valid)}
        return loss, {"accuracy": masked_mean((errors == 0).all(-1), valid)}

    def fitted(
        self,
        state: AgentState,
        lesson: Lesson,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        """The state after the optimiser's steps on one batch."""
        batch, axis = minibatched(lesson, lesson.memory)
        model, metrics = fit(
            functools.partial(self.loss, state.spec),
            state.shared["model"],
            self.make_optimizer(progress),
            batch,
            key=key,
            epochs=self.epochs,
            minibatches=self.minibatches,
            axis=axis,
            axis_name=axis_name,
            valid=lambda minibatch: ~minibatch.steps.last,
        )
        return state.replace(shared={"model": model}), metrics
