"""Imagination-augmented agents (Weber, Racanière et al. 2017, arXiv:1707.06203).

The agent is A2C on an `Outlook`: the real frame, and rollouts imagined by a learned model.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.a2c import A2C
from jaxrl.agents.i2a.hand_overs import take_baseline, take_model, take_model_and_weights
from jaxrl.agents.i2a.model_fitting import ModelFitting, Past, with_past
from jaxrl.agents.i2a.networks import (
    SMALLEST_SIDE,
    EncoderCell,
    ImaginationTorso,
    Outlook,
    RolloutEncoder,
    RolloutPolicy,
)
from jaxrl.distributions import Categorical
from jaxrl.errors import BadInput
from jaxrl.learning.fit import Model, fit
from jaxrl.learning.learner import Learner, OptimizerName
from jaxrl.losses.masking import masked_mean
from jaxrl.networks.torsos import CONVOLUTIONS
from jaxrl.settings import inherited, static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, Stage, TimeStep, Trajectory

_CONSTANTS = ("palette", "step_reward", "event_rewards")
_BASELINE_WIDTHS = tuple(width for width, _, _ in CONVOLUTIONS["conv"].layers)


class Noise(NamedTuple):
    """Gumbel noise for the real action, and for the imagined ones."""

    action: Array  # [actions]
    rollouts: Array  # [depth, rollouts, actions]


class Record(NamedTuple):
    """What `act` records, so that `learn` evaluates exactly the policy that acted."""

    outlook: Outlook
    logits: Array
    noise: Array  # of the imagined rollouts


class I2A(Learner):
    """Imagination-augmented agent: A2C that also reads the rollouts of a learned model."""

    learning_rate: float = inherited(A2C, "learning_rate", 7e-4)
    rollout_length: int = inherited(A2C, "rollout_length", 5)
    optimizer: OptimizerName = inherited(A2C, "optimizer", "rmsprop")
    beta2: float = inherited(A2C, "beta2", 0.99)
    gamma: float = inherited(A2C, "gamma", 0.99)
    gae_lambda: float = inherited(A2C, "gae_lambda", 1.0)
    entropy_weight: float = inherited(A2C, "entropy_weight", 0.01)
    anneal_entropy: bool = inherited(A2C, "anneal_entropy", False)
    value_weight: float = inherited(A2C, "value_weight", 0.5)
    standardize_advantages: bool = inherited(A2C, "standardize_advantages", False)
    hidden_sizes: tuple[int, ...] = inherited(A2C, "hidden_sizes", (256,))
    trunk_channels: int = static(
        16, "The number of channels in the convolutions that encode a frame.", low=1
    )

    depth: int = static(3, "The number of steps in each imagined rollout.", low=1, high=1000)
    full_rollout: bool = static(
        True, "Imagine one rollout for each action, instead of a single rollout."
    )
    copy_model: bool = static(
        False, "Run the control experiment, whose model predicts that nothing ever changes."
    )
    encoder: EncoderCell = static("lstm", "The rollout encoder's recurrent cell.")
    encoder_size: int = static(256, "The width of an imagined rollout's encoding.", low=1)
    encode_backward: bool = static(
        True, "Encode each imagined rollout from its last step to its first."
    )
    distillation_learning_rate: float | None = traced(
        None, "The rollout policy's learning rate. With none, it uses learning_rate.", low=0
    )

    baseline_steps: int = static(
        1_000_000, "The number of steps in the first stage, which trains the baseline agent.", low=1
    )
    model_steps: int = static(
        1_000_000,
        "The number of steps in the second stage, which trains the environment model.",
        low=1,
    )
    model_rollout_length: int = static(
        2,
        "The number of steps in each environment between updates of the environment model.",
        low=1,
    )
    model_learning_rate: float | None = traced(
        None, "The environment model's learning rate. With none, it uses learning_rate.", low=0
    )
    model_optimizer: OptimizerName = static("adam", "The environment model's optimiser.")
    model_channels: int = inherited(ModelFitting, "channels", 64)
    model_blocks: int = inherited(ModelFitting, "blocks", 2)
    model_wide_kernel: int = inherited(ModelFitting, "wide_kernel", 10)
    model_head_size: int = inherited(ModelFitting, "head_size", 256)
    model_event_weight: float = inherited(ModelFitting, "event_weight", 0.1)
    model_exploration: float = inherited(ModelFitting, "exploration", 0.1)

    scale_rewards: bool = inherited(A2C, "scale_rewards")
    model_history: float | None = inherited(ModelFitting, "history")
    model_pools_events: bool = inherited(ModelFitting, "pools_events")
    model_counts_sprites: bool = inherited(ModelFitting, "counts_sprites")
    late_model_learning_rate: float | None = traced(
        None,
        "The environment model's learning rate in the last stage. With none, the model stays "
        "frozen.",
        low=0,
    )
    event_scale: float | None = traced(
        None,
        "If set, the rollout encoder also reads each event's probability, multiplied by this.",
        above=0,
    )
    from_baseline: bool = static(
        False,
        "Give the model-free path the baseline's layer widths and, if that stage ran, its "
        "parameters.",
    )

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
        take = take_model_and_weights if self.from_baseline else take_model
        return [
            Stage("baseline", fitting.baseline, self.baseline_steps),
            Stage("model", fitting, self.model_steps, take_baseline),
            Stage("imagination", self, steps, take),
        ]

    def init(self, spec: Spec, key: Array) -> AgentState:
        """Initialises the agent. The environment model is random until a stage supplies one."""
        agent_key, policy_key, model_key = jax.random.split(key, 3)
        params = self.rollout_policy(spec).init(policy_key, spaces.zeros(spec.obs))["params"]
        shared = {
            "agent": self.actor_critic(spec).init(self.outlook_spec(spec), agent_key).shared,
            "rollout_policy": Model.create(params, self.distillation_optimizer()),
        }
        if self._fits_late():
            shared |= self.fitting().learnable(spec, model_key)
        elif not self.copy_model:
            shared["environment_model"] = self.fitting().initial_params(spec, model_key)
        return AgentState(spec, shared)

    def initial_memory(self, spec: Spec) -> PyTree:
        return () if self.copy_model else self.fitting().initial_memory(spec)

    def noise(self, spec: Spec, key: Array) -> Noise:
        steps, actions = self.outlook_spec(spec).obs.rewards.shape[:2], _actions(spec)
        gumbel = jax.random.gumbel(key, (1 + steps[0] * steps[1], actions), jnp.float32)
        return Noise(gumbel[0], gumbel[1:].reshape(*steps, actions))

    def imagine(self, state: AgentState, frame: Array, noise: Array, *past: Array) -> Outlook:
        """Imagines rollouts from one frame with the environment model.

        With `full_rollout`, rollout a starts with action a. The rollout policy chooses all other
        actions.
        """
        spec, rollouts, fitting = state.spec, noise.shape[1], self.fitting()
        if self.copy_model:
            frames = jnp.broadcast_to(frame, (self.depth, rollouts, *frame.shape))
            return Outlook(frame, frames, spaces.zeros(self.outlook_spec(spec).obs.rewards))
        palette = jnp.array(spec.constants["palette"], jnp.float32)
        model, policy = state.shared["environment_model"], state.shared["rollout_policy"].params

        def step(carry: tuple[Array, Past], draw: tuple[Array, Array]) -> tuple[Any, Any]:
            (frames, past), (forced, gumbel) = carry, draw
            actions = jax.lax.cond(
                forced,
                lambda: jnp.arange(rollouts),
                lambda: self.imitation(spec, policy, frames).perturbed(gumbel),
            )
            cells, events = fitting.predict(spec, model, with_past(frames, past), actions)
            past, frames = fitting.faded(past, frames), palette[fitting.painted(spec, cells)]
            return (frames, past), (frames, self._rewards(spec, jax.nn.sigmoid(events)))

        starts = jax.tree.map(lambda x: jnp.broadcast_to(x, (rollouts, *x.shape)), (frame, past))
        forced = (jnp.arange(self.depth) == 0) & self.full_rollout
        return Outlook(frame, *jax.lax.scan(step, starts, (forced, noise))[1])

    def _rewards(self, spec: Spec, events: Array) -> Array:
        """Converts [..., events] probabilities to the rewards that an `Outlook` holds."""
        worth = jnp.array(spec.constants["event_rewards"], jnp.float32)
        rewards = spec.constants["step_reward"] + events @ worth
        if self.event_scale is None:
            return rewards
        return jnp.concatenate([rewards[..., None], self.event_scale * events], -1)

    def _look(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: Array
    ) -> tuple[PyTree, Outlook]:
        memory, past = (memory, ()) if self.copy_model else self.fitting().recall(memory, timestep)
        return memory, self.imagine(state, timestep.obs, noise, *past)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: Noise, greedy: bool
    ) -> tuple[Array, PyTree, Record]:
        memory, outlook = self._look(state, memory, timestep, noise.rollouts)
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
        """Runs A2C on the recorded outlooks. No gradient flows into the imagined rollouts."""
        steps, record = trajectory.steps, trajectory.extras
        agent, spec = self.actor_critic(state.spec), self.outlook_spec(state.spec)
        # The final time step has not been acted on, so it reuses the noise of the one before.
        look, last = functools.partial(self._look, state), jax.tree.map(lambda x: x[-1], steps)
        _, final = jax.vmap(look)(trajectory.end_memory, last, record.noise[-1])
        outlooks = jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), record.outlook, final)
        seen = trajectory.replace(
            steps=steps.replace(obs=outlooks),
            extras=trajectory.action,
            start_memory=agent.initial_memory(spec),
        )
        inner = AgentState(spec, state.shared["agent"])
        inner, metrics = agent.learn(inner, seen, key, progress, axis_name)

        loss = functools.partial(self.distillation_loss, state.spec)
        policy, optimizer = state.shared["rollout_policy"], self.distillation_optimizer(progress)
        policy, distilled = fit(
            loss,
            policy,
            optimizer,
            trajectory,
            axis_name=axis_name,
            valid=lambda window: window.valid,
        )
        metrics |= {f"distillation_{name}": value for name, value in distilled.items()}

        if self._fits_late():
            fitting = self.fitting().replace(learning_rate=self.late_model_learning_rate)
            state, fitted = fitting.learn(state, trajectory, key, progress, axis_name)
            metrics |= {
                f"model_{name}" if name in metrics else name: fitted[name] for name in fitted
            }
        shared = state.shared | {"agent": inner.shared, "rollout_policy": policy}
        return state.replace(shared=shared), metrics

    def distillation_loss(
        self, spec: Spec, params: PyTree, trajectory: Trajectory
    ) -> tuple[Array, Metrics]:
        """The loss with which the rollout policy learns to imitate the agent on real frames."""
        mask, teacher = trajectory.valid, trajectory.extras.logits
        logits = self.imitation(spec, params, trajectory.before.obs).logits
        loss = losses.distillation_loss(logits, teacher, mask=mask)
        kl = loss - masked_mean(losses.categorical_entropy(teacher), mask)
        return loss, {"kl": kl}

    def imitation(self, spec: Spec, params: PyTree, frames: Array) -> Categorical:
        logits: Any = self.rollout_policy(spec).apply({"params": params}, frames)
        return Categorical(logits)

    def rollout_policy(self, spec: Spec) -> RolloutPolicy:
        return RolloutPolicy(_actions(spec), self.trunk_channels, self.hidden_sizes, self.precision)

    def distillation_optimizer(self, progress: ArrayLike = 0.0) -> optax.GradientTransformation:
        return Learner(**self._rate(self.distillation_learning_rate)).make_optimizer(progress)

    def outlook_spec(self, spec: Spec) -> Spec:
        """The environment as the actor-critic sees it."""
        steps = self.depth, _actions(spec) if self.full_rollout and not self.copy_model else 1
        events = () if self.event_scale is None else (1 + len(spec.constants["event_rewards"]),)
        frames, rewards = (spaces.Box((*steps, *shape)) for shape in (spec.obs.shape, events))
        obs = Outlook(spec.obs, frames, rewards)
        return dataclasses.replace(spec, obs=obs)

    def actor_critic(self, spec: Spec) -> A2C:
        """Builds the A2C agent that learns in the last stage."""
        channels, dtype = self.trunk_channels, self.precision
        encoder = RolloutEncoder(
            channels, self.encoder, self.encoder_size, self.encode_backward, dtype
        )
        codes = _actions(spec) if self.full_rollout else 1
        widths = _BASELINE_WIDTHS if self.from_baseline else (channels, channels)
        return self._a2c(module=ImaginationTorso(encoder, codes, widths, self.hidden_sizes, dtype))

    def fitting(self) -> ModelFitting:
        """Builds the agent of the second stage, which contains the first stage's baseline."""
        return ModelFitting(
            **self._rate(self.model_learning_rate),
            optimizer=self.model_optimizer,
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
            history=self.model_history,
            pools_events=self.model_pools_events,
            counts_sprites=self.model_counts_sprites,
        )

    def _fits_late(self) -> bool:
        return self.late_model_learning_rate is not None and not self.copy_model

    def _a2c(self, **others: Any) -> A2C:
        """Builds an A2C agent with all the settings that I2A and A2C have in common."""
        common = {name: value for name, value in vars(self).items() if hasattr(A2C, name)}
        common["scale_observations"] = False  # frames have the palette's colours, from 0 to 1
        return _InnerA2C(**common, shared_network=True, **others, owner=self)

    def _rate(self, rate: float | None) -> dict[str, Any]:
        rate = self.learning_rate if rate is None else rate
        return {"learning_rate": rate, "anneal_learning_rate": self.anneal_learning_rate}


class _InnerA2C(A2C):
    """A2C with the optimiser of the I2A that it is part of."""

    owner: Any = None

    def make_optimizer(self, *arguments: Any, **keywords: Any) -> optax.GradientTransformation:
        return self.owner.make_optimizer(*arguments, **keywords)


def _actions(spec: Spec) -> int:
    assert isinstance(spec.action, spaces.Discrete)
    return spec.action.n
