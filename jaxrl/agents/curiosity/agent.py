"""Curiosity by self-supervised prediction (Pathak et al. 2017, arXiv:1705.05363)."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.curiosity.networks import CuriosityNetwork, Encoder, EncoderKind, Predictions
from jaxrl.agents.curiosity.visits import Visits
from jaxrl.errors import BadInput, check_divides
from jaxrl.learning.fit import Model, fit
from jaxrl.learning.learner import Learner, OptimizerName
from jaxrl.learning.replay import EARNED
from jaxrl.learning.scaling import SCALES, empty_scales, taken_in
from jaxrl.learning.statistics import RunningMoments
from jaxrl.learning.windows import acted_on
from jaxrl.learning.wrapper import AgentWrapper
from jaxrl.losses.masking import masked_mean
from jaxrl.networks.layers import Activation
from jaxrl.settings import static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, Trajectory

# The module derives its own random stream, so the wrapped agent gets the same keys as it would
# without the wrapper.
_OWN_STREAM = 1705_05363


class Transitions(NamedTuple):
    """Transitions (observation, action, next observation), with any leading axes."""

    obs: PyTree
    action: Array
    next_obs: PyTree
    valid: Array


class Curious(AgentWrapper):
    """Add a bonus for transitions that the Intrinsic Curiosity Module fails to predict.

    The module has its own parameters and optimiser, and takes no part in acting. If the agent
    scales observations and rewards, the module does too, so the bonus does not depend on their
    units. The module's parameters are in `state.shared["own"]["model"].params`.
    """

    switch = "curiosity"
    bonus_weight: float = traced(
        0.01, "The weight of the prediction error in the reward (eta in the paper).", low=0
    )
    reward_weight: float = traced(
        1.0, "The weight of the environment's reward; 0 is pure curiosity.", low=0
    )
    episodic: bool = static(
        False,
        "Give the bonus only for an observation that is new in its episode, and relative to the "
        "rollout's mean error. This suits mazes that change with each episode.",
    )
    normalize_bonus: bool = static(
        False, "Divide the prediction error by its running standard deviation."
    )
    clip: float | None = traced(
        None,
        "Clip the sum of reward and bonus to this absolute value, or none for no clipping.",
        above=0,
    )
    forward_weight: float = traced(
        0.2,
        "The forward model's share of the curiosity module's loss (beta in the paper).",
        low=0,
        high=1,
    )
    detach_features: bool = static(False, "Train the encoder with the inverse model's loss only.")
    encoder: EncoderKind = static(
        "auto",
        "The feature encoder. auto uses convolutions for large images, and identity uses the "
        "observation itself.",
    )
    encoder_sizes: tuple[int, ...] = static(
        (64, 32), "The widths of the encoder's dense layers.", low=1
    )
    hidden_size: int = static(
        256, "The width of the hidden layer in the inverse and forward models.", low=1
    )
    activation: Activation = static(
        "relu", "The activation function of the inverse and forward models."
    )
    module_learning_rate: float | None = traced(
        None, "The curiosity module's learning rate. With none, it uses learning_rate.", low=0
    )
    optimizer: OptimizerName = static("adam", "The curiosity module's optimiser.")
    max_grad_norm: float | None = traced(
        40.0, "Clip the curiosity module's gradient to this norm, or none for no clipping.", above=0
    )
    epochs: int = static(
        4, "The number of passes that the curiosity module makes over each rollout.", low=1
    )
    minibatches: int = static(
        4, "The number of minibatches in each of the curiosity module's epochs.", low=1
    )

    @property
    def recognises_observations(self) -> bool:
        """Whether it compares observations across rollouts, so that their scale must not drift."""
        return self.episodic

    def check(self, spec: Spec, devices: int = 1) -> None:
        if spec.agents is not None:
            raise BadInput(
                f"Curiosity is for one agent, but this environment has {spec.agents}. Turn it off."
            )
        super().check(spec, devices)
        length, count = self.batch_shape(spec)
        each = " on each device" if devices > 1 else ""
        rows = length * count // devices
        check_divides(rows, f"rows{each}", self.minibatches, "curiosity_minibatches")

    def inner_spec(self, spec: Spec) -> Spec:
        if getattr(self.agent, "predict_bonus", True):
            return spec
        return dataclasses.replace(spec, constants=spec.constants | {EARNED: True})

    def network(self, spec: Spec) -> CuriosityNetwork:
        encoder = Encoder(spec.obs, self.encoder, self.encoder_sizes)
        return CuriosityNetwork(
            encoder, spec.action, self.hidden_size, self.activation, self.detach_features
        )

    def module_optimizer(self) -> optax.GradientTransformation:
        rate = self.module_learning_rate
        return Learner(
            learning_rate=self.learning_rate if rate is None else rate,
            optimizer=self.optimizer,
            max_grad_norm=self.max_grad_norm,
        ).make_optimizer()

    def init(self, spec: Spec, key: Array) -> AgentState:
        inputs = spaces.zeros((spec.obs, spec.action, spec.obs), 1)
        params = self.network(spec).init(jax.random.fold_in(key, _OWN_STREAM), *inputs)["params"]
        model = Model.create(params, self.module_optimizer())
        own: PyTree = {"model": model, "errors": RunningMoments.create()}
        own[SCALES] = empty_scales(self.agent, spec)
        last_bonus = jnp.zeros(self.batch_shape(spec)[1], jnp.float32)
        kept = (last_bonus, Visits.create(len(last_bonus))) if self.episodic else last_bonus
        return self.outer(spec, self.agent.init(self.inner_spec(spec), key), own, kept)

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        steps, valid = trajectory.steps, trajectory.valid
        obs, earned, scales = steps.obs, steps.reward, state.shared["own"][SCALES]
        if (before := scales) is not None:
            scales = taken_in(before, trajectory, axis_name)
            obs = scales.for_learning(before).standardize(obs, getattr(self, "observation_clip", 0))
            earned /= scales.reward_unit
        next_obs = jax.tree.map(lambda x: x[1:], obs)
        batch = Transitions(acted_on(obs), trajectory.action, next_obs, valid)
        bonus, errors = self.bonus(state, batch, axis_name)
        if self.episodic:
            last_bonus, visits = state.per_env["own"]
            visits, is_new = visits.record(steps)
            bonus *= is_new
            kept: PyTree = bonus[-1], visits
        else:
            last_bonus, kept = state.per_env["own"], bonus[-1]

        # The first time step is the previous rollout's last. It gets the same bonus again, because
        # an agent with a replay buffer may store either copy.
        paid = jnp.concatenate([last_bonus[None], bonus])
        earned = self.reward_weight * earned
        if EARNED in self.inner_spec(state.spec).constants:
            steps = steps.replace(labels=steps.labels | {EARNED: earned})
        reward = earned + paid
        if self.clip is not None:
            reward = jnp.clip(reward, -self.clip, self.clip)
        rewarded = trajectory.replace(steps=steps.replace(reward=reward))
        inner, metrics = self.learn_inner(state, rewarded, key, progress, axis_name)

        model, own_metrics = fit(
            functools.partial(self.loss, state.spec),
            state.shared["own"]["model"],
            self.module_optimizer(),
            jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch),
            key=jax.random.fold_in(key, _OWN_STREAM),
            epochs=self.epochs,
            minibatches=self.minibatches,
            valid=lambda minibatch: minibatch.valid,
            axis_name=axis_name,
        )
        own_metrics["bonus"] = masked_mean(bonus, valid, axis_name)
        metrics |= {f"curiosity_{name}": value for name, value in own_metrics.items()}
        own = {"model": model, "errors": errors, SCALES: scales}
        return self.outer(state.spec, inner, own, kept), metrics

    def predict(self, spec: Spec, params: PyTree, batch: Transitions) -> Predictions:
        outputs: Any = self.network(spec).apply(
            {"params": params}, batch.obs, batch.action, batch.next_obs
        )
        return outputs

    def bonus(
        self, state: AgentState, batch: Transitions, axis_name: str | None
    ) -> tuple[Array, RunningMoments]:
        """Returns each transition's bonus, eta * L_F, before the module has learned from it."""
        own = state.shared["own"]
        _, predicted, next_features = self.predict(state.spec, own["model"].params, batch)
        errors = losses.curiosity_bonus(predicted, next_features, eta=1.0, mask=batch.valid)
        if self.episodic:
            mean = masked_mean(errors, batch.valid, axis_name)
            errors = jnp.sqrt(errors / jnp.where(mean > 0, mean, 1))
        if not self.normalize_bonus:
            return self.bonus_weight * errors, own["errors"]
        moments = own["errors"].update(errors, batch.valid, axis_name)
        return self.bonus_weight * errors / moments.std, moments

    def loss(self, spec: Spec, params: PyTree, batch: Transitions) -> tuple[Array, Metrics]:
        """L = (1 - beta) * L_I + beta * L_F."""
        log_probs, predicted, next_features = self.predict(spec, params, batch)
        inverse = losses.inverse_model_loss(log_probs, mask=batch.valid)
        forward = losses.forward_model_loss(predicted, next_features, mask=batch.valid)
        loss = (1 - self.forward_weight) * inverse + self.forward_weight * forward
        return loss, {"inverse_loss": inverse, "forward_loss": forward}
