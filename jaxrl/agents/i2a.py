"""Imagination-augmented agents (Weber, Racanière et al. 2017, arXiv:1707.06203).

The agent is A2C on an `Outlook`: the real frame, and rollouts imagined by a frozen model.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.a2c import A2C
from jaxrl.agents.model_fitting import ModelFitting
from jaxrl.distributions import Categorical
from jaxrl.errors import BadInput
from jaxrl.learning.fit import Model, device_share, fit
from jaxrl.learning.learner import Learner
from jaxrl.losses.masking import masked_mean
from jaxrl.networks.i2a import (
    SMALLEST_SIDE,
    EncoderCell,
    ImaginationTorso,
    Outlook,
    RolloutEncoder,
    RolloutPolicy,
)
from jaxrl.settings import inherited, static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, Stage, TimeStep, Trajectory

_CONSTANTS = ("palette", "step_reward", "event_rewards")


class Noise(NamedTuple):
    """Gumbel noise for the real action, and for the imagined ones."""

    action: Array  # [actions]
    rollouts: Array  # [depth, rollouts, actions]


class Record(NamedTuple):
    """What acting leaves for learning, which so scores the very policy that acted."""

    outlook: Outlook
    logits: Array
    noise: Array  # of the rollouts


class I2A(Learner):
    """Imagination-augmented agent: A2C that also reads the rollouts of a learned model."""

    learning_rate: float = inherited(A2C, "learning_rate", 7e-4)
    rollout_length: int = inherited(A2C, "rollout_length", 5)
    optimizer: Literal["adam", "rmsprop", "sgd"] = inherited(A2C, "optimizer", "rmsprop")
    beta2: float = inherited(A2C, "beta2", 0.99)
    gamma: float = inherited(A2C, "gamma", 0.99)
    gae_lambda: float = inherited(A2C, "gae_lambda", 1.0)
    entropy_weight: float = inherited(A2C, "entropy_weight", 0.01)
    anneal_entropy: bool = inherited(A2C, "anneal_entropy", False)
    value_weight: float = inherited(A2C, "value_weight", 0.5)
    standardize_advantages: bool = inherited(A2C, "standardize_advantages", False)
    hidden_sizes: tuple[int, ...] = inherited(A2C, "hidden_sizes", (256,))
    trunk_channels: int = static(16, "The width of the convolutions that read a frame.", low=1)

    depth: int = static(3, "Imagined steps in each rollout.", low=1, high=1000)
    full_rollout: bool = static(True, "Imagine one rollout for each action, not just one.")
    copy_model: bool = static(False, "The control: imagine that nothing ever changes.")
    encoder: EncoderCell = static("lstm", "The rollout encoder's recurrent cell.")
    encoder_size: int = static(256, "The width of a rollout's code.", low=1)
    encode_backward: bool = static(True, "Read each rollout from its last step to its first.")
    distillation_learning_rate: float | None = traced(
        None, "The rollout policy's step size; none uses learning_rate.", low=0
    )

    baseline_steps: int = static(1_000_000, "Steps of the first stage: the baseline.", low=1)
    model_steps: int = static(1_000_000, "Steps of the second stage: the model.", low=1)
    model_rollout_length: int = static(2, "Steps in each environment per model update.", low=1)
    model_learning_rate: float | None = traced(
        None, "The environment model's step size; none uses learning_rate.", low=0
    )
    model_channels: int = inherited(ModelFitting, "channels", 64)
    model_blocks: int = inherited(ModelFitting, "blocks", 2)
    model_wide_kernel: int = inherited(ModelFitting, "wide_kernel", 10)
    model_head_size: int = inherited(ModelFitting, "head_size", 256)
    model_event_weight: float = inherited(ModelFitting, "event_weight", 0.1)
    model_exploration: float = inherited(ModelFitting, "exploration", 0.1)

    def check(self, spec: Spec, devices: int = 1) -> None:
        if any(name not in spec.constants for name in _CONSTANTS):
            raise BadInput(
                "i2a needs an environment that labels its cells and events, with the constants "
                f"{', '.join(_CONSTANTS)}. Use MiniPacman, or another agent."
            )
        obs, colours = spec.obs, len(spec.constants["palette"][0])
        sides = obs.shape[:2] if isinstance(obs, spaces.Box) and len(obs.shape) == 3 else (0, 0)
        if obs != spaces.Box((*sides, colours), low=0, high=1) or min(sides) < SMALLEST_SIDE:
            raise BadInput(
                f"i2a imagines frames of at least {SMALLEST_SIDE} x {SMALLEST_SIDE} cells, with "
                f"{colours} colours from 0 to 1, but the observation is {obs}. "
                "Turn frame_stack and normalize_observations off."
            )
        if not isinstance(spec.action, spaces.Discrete):
            raise BadInput(f"i2a needs Discrete actions, not {spec.action}. Use another agent.")

    def stages(self, steps: int) -> list[Stage]:
        if self.copy_model:
            return [Stage("copy", self, steps)]
        fitting = self.fitting()
        return [
            Stage("baseline", fitting.baseline, self.baseline_steps),
            Stage("model", fitting, self.model_steps, fitting.take_baseline),
            Stage("imagination", self, steps, _take_model),
        ]

    def init(self, spec: Spec, key: Array) -> AgentState:
        """The model is random until `stages` hands a fitted one over."""
        agent_key, policy_key, model_key = jax.random.split(key, 3)
        params = self.rollout_policy(spec).init(policy_key, spaces.zeros(spec.obs))["params"]
        shared = {
            "agent": self.actor_critic(spec).init(self.outlook_spec(spec), agent_key).shared,
            "rollout_policy": Model.create(params, self.distillation_optimizer()),
        }
        if not self.copy_model:
            shared["environment_model"] = self.fitting().initial_params(spec, model_key)
        return AgentState(spec, shared)

    def noise(self, spec: Spec, key: Array) -> Noise:
        steps, actions = self.outlook_spec(spec).obs.rewards.shape, _actions(spec)
        gumbel = jax.random.gumbel(key, (1 + steps[0] * steps[1], actions), jnp.float32)
        return Noise(gumbel[0], gumbel[1:].reshape(*steps, actions))

    def imagine(self, state: AgentState, frame: Array, noise: Array) -> Outlook:
        """Rolls the model out from one frame. Rollout a starts with action a; later actions are
        the rollout policy's."""
        spec, rollouts = state.spec, noise.shape[1]
        if self.copy_model:
            frames = jnp.broadcast_to(frame, (self.depth, rollouts, *frame.shape))
            return Outlook(frame, frames, jnp.zeros((self.depth, rollouts), jnp.float32))
        palette, step_reward, event_rewards = (
            jnp.array(spec.constants[name], jnp.float32) for name in _CONSTANTS
        )
        model, policy = state.shared["environment_model"], state.shared["rollout_policy"].params

        def step(frames: Array, draw: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            forced, gumbel = draw
            actions = jax.lax.cond(
                forced,
                lambda: jnp.arange(rollouts),
                lambda: self.imitation(spec, policy, frames).perturbed(gumbel),
            )
            cells, events = self.fitting().predict(spec, model, frames, actions)
            frames = palette[cells.argmax(-1)]
            return frames, (frames, step_reward + jax.nn.sigmoid(events) @ event_rewards)

        starts = jnp.broadcast_to(frame, (rollouts, *frame.shape))
        forced = (jnp.arange(self.depth) == 0) & self.full_rollout
        return Outlook(frame, *jax.lax.scan(step, starts, (forced, noise))[1])

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: Noise, greedy: bool
    ) -> tuple[Array, PyTree, Record]:
        outlook = self.imagine(state, timestep.obs, noise.rollouts)
        agent, spec = self.actor_critic(state.spec), self.outlook_spec(state.spec)
        params, row = state.shared["agent"]["model"].params, timestep.replace(obs=outlook)
        _, policy, _ = agent.unroll(spec, params, agent.initial_memory(spec), row)
        assert isinstance(policy, Categorical)
        action = policy.mode() if greedy else policy.perturbed(noise.action)
        return action, memory, Record(outlook, policy.logits, noise.rollouts)

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        """A2C on the recorded outlooks, which are data: no gradient enters the imagination."""
        steps, record = trajectory.steps, trajectory.extras
        agent, spec = self.actor_critic(state.spec), self.outlook_spec(state.spec)
        # The bootstrap row has not been acted on, so it borrows the noise of the row before.
        final = jax.vmap(self.imagine, (None, 0, 0))(state, steps.obs[-1], record.noise[-1])
        outlooks = jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), record.outlook, final)
        seen = trajectory.replace(
            steps=steps.replace(obs=outlooks),
            extras=trajectory.action,
            start_memory=agent.initial_memory(spec),
        )
        inner = AgentState(spec, state.shared["agent"])
        inner, metrics = agent.learn(inner, seen, key, progress, axis_name)

        loss = functools.partial(self.distillation_loss, state.spec, axis_name)
        policy, optimizer = state.shared["rollout_policy"], self.distillation_optimizer(progress)
        policy, distilled = fit(loss, policy, optimizer, trajectory, axis_name=axis_name)
        metrics |= {f"distillation_{name}": value for name, value in distilled.items()}
        shared = state.shared | {"agent": inner.shared, "rollout_policy": policy}
        return state.replace(shared=shared), metrics

    def distillation_loss(
        self, spec: Spec, axis_name: str | None, params: PyTree, trajectory: Trajectory
    ) -> tuple[Array, Metrics]:
        """The rollout policy imitates the agent on real frames."""
        mask, teacher = trajectory.valid, trajectory.extras.logits
        logits = self.imitation(spec, params, trajectory.before.obs).logits
        loss = losses.distillation_loss(logits, teacher, mask=mask)
        kl = loss - masked_mean(losses.categorical_entropy(teacher), mask)
        share = device_share(mask, axis_name)
        return share * loss, {"kl": share * kl}

    def imitation(self, spec: Spec, params: PyTree, frames: Array) -> Categorical:
        logits: Any = self.rollout_policy(spec).apply({"params": params}, frames)
        return Categorical(logits)

    def rollout_policy(self, spec: Spec) -> RolloutPolicy:
        return RolloutPolicy(_actions(spec), self.trunk_channels, self.hidden_sizes, self.precision)

    def distillation_optimizer(self, progress: ArrayLike = 0.0) -> optax.GradientTransformation:
        return Learner(**self._adam(self.distillation_learning_rate)).make_optimizer(progress)

    def outlook_spec(self, spec: Spec) -> Spec:
        """The environment as the actor-critic sees it."""
        steps = self.depth, _actions(spec) if self.full_rollout and not self.copy_model else 1
        obs = Outlook(spec.obs, spaces.Box((*steps, *spec.obs.shape)), spaces.Box(steps))
        return dataclasses.replace(spec, obs=obs)

    def actor_critic(self, spec: Spec) -> A2C:
        """The learner of the last stage."""
        channels, dtype = self.trunk_channels, self.precision
        encoder = RolloutEncoder(
            channels, self.encoder, self.encoder_size, self.encode_backward, dtype
        )
        codes = _actions(spec) if self.full_rollout else 1
        return self._a2c(
            module=ImaginationTorso(encoder, codes, channels, self.hidden_sizes, dtype)
        )

    def fitting(self) -> ModelFitting:
        """The agent of the second stage, which holds that of the first."""
        return ModelFitting(
            **self._adam(self.model_learning_rate),
            num_envs=self.num_envs,
            rollout_length=self.model_rollout_length,
            precision=self.precision,
            baseline=self._a2c(torso="conv", activation="relu"),
            channels=self.model_channels,
            blocks=self.model_blocks,
            wide_kernel=self.model_wide_kernel,
            head_size=self.model_head_size,
            event_weight=self.model_event_weight,
            exploration=self.model_exploration,
        )

    def _a2c(self, **others: Any) -> A2C:
        """A2C with every setting that this agent shares with it."""
        common = {name: value for name, value in vars(self).items() if hasattr(A2C, name)}
        return A2C(**common, shared_network=True, **others)

    def _adam(self, rate: float | None) -> dict[str, Any]:
        rate = self.learning_rate if rate is None else rate
        return {"learning_rate": rate, "anneal_learning_rate": self.anneal_learning_rate}


def _actions(spec: Spec) -> int:
    assert isinstance(spec.action, spaces.Discrete)
    return spec.action.n


def _take_model(previous: AgentState, fresh: AgentState) -> AgentState:
    """`previous` ends the model stage, or a whole earlier run, perhaps of another mode."""
    if "environment_model" not in previous.shared:
        raise BadInput("That run has no environment model. Name a run of i2a without copy_model.")
    given, own = (state.shared["environment_model"] for state in (previous, fresh))
    if jax.tree.map(jnp.shape, given) != jax.tree.map(jnp.shape, own):
        raise BadInput(
            "That run's environment model has another size. Keep its maze, model_channels, "
            "model_blocks, model_wide_kernel and model_head_size."
        )
    return fresh.replace(shared=fresh.shared | {"environment_model": given})
