"""An actor-critic that follows instructions and learns auxiliary tasks from a replay buffer.

Hermann et al. 2017 (arXiv:1706.06551), on UNREAL (Jaderberg et al. 2016, arXiv:1611.05397).
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.actor_critic import ActorCritic
from jaxrl.agents.ppo import PPO
from jaxrl.agents.unreal.language import Reader
from jaxrl.agents.unreal.networks import UnrealNetwork, Unrolled
from jaxrl.agents.unreal.senses import (
    VISIONS,
    VisionKind,
    controlled_area,
    frame_side,
    mission_of,
    vision_for,
)
from jaxrl.errors import BadInput
from jaxrl.learning.fit import fit
from jaxrl.learning.learner import Learner
from jaxrl.learning.replay import Replay, earned
from jaxrl.learning.scaling import ScalingLearner, updates_scales
from jaxrl.learning.windows import acted_on, device_shares, window_gae, window_vtrace
from jaxrl.losses.masking import masked_mean
from jaxrl.networks.heads import policy_noise
from jaxrl.networks.memory import empty_memory
from jaxrl.settings import inherited, static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory, WithLogProb

Task = Literal["autoencoder", "language", "reward", "value", "pixels"]
_REWARD_FRAMES = 3


class Batch(NamedTuple):
    """What one update learns from."""

    fresh: Trajectory
    replayed: Trajectory | None  # drawn uniformly; it serves every task but reward prediction
    skewed: Trajectory | None


class Unreal(ScalingLearner):
    """UNREAL with language: a recurrent actor-critic with auxiliary tasks on replayed data."""

    learning_rate: float = inherited(Learner, "learning_rate", 1e-3)
    num_envs: int = inherited(Learner, "num_envs", 32)
    rollout_length: int = inherited(Learner, "rollout_length", 16)
    gamma: float = inherited(ActorCritic, "gamma", 0.99)
    gae_lambda: float = inherited(ActorCritic, "gae_lambda", 0.9)
    entropy_weight: float = traced(0.01, "The weight of the entropy bonus.", low=0)
    value_weight: float = inherited(ActorCritic, "value_weight", 0.25)

    tasks: tuple[Task, ...] = static(
        ("autoencoder", "language", "reward", "value"),
        "Auxiliary tasks, any of autoencoder, language, reward, value and pixels.",
    )
    autoencoder_weight: float = traced(1.0, "The weight of the temporal autoencoder.", low=0)
    language_weight: float = traced(0.01, "The weight of language prediction.", low=0)
    reward_weight: float = traced(0.02, "The weight of reward prediction.", low=0)
    value_replay_weight: float = traced(0.25, "The weight of value replay.", low=0)
    pixels_weight: float = traced(1.0, "The weight of pixel control.", low=0)
    pixels_gamma: float = traced(0.9, "The discount factor of pixel control.", low=0, high=1)
    replay_size: int = static(
        512, "The capacity of the replay buffer, in steps for each environment.", low=4, high=2**20
    )
    replay_length: int = static(3, "The maximum number of steps in a replayed sequence.", low=1)
    replay_samples: int = static(
        1,
        "The number of replayed sequences of each kind (uniform, and skewed towards rewards) for "
        "each environment and update.",
        low=1,
    )

    vision: VisionKind = static(
        "auto", "The convolutional encoder. With auto, it is chosen by the frame size."
    )
    word_size: int = static(32, "The width of a word's embedding.", low=1)
    language_size: int = static(32, "The width of the instruction's LSTM.", low=1)
    gate_vision: bool = static(
        True, "Let the instruction, if there is one, scale the channels of the visual features."
    )
    mixing_size: int | None = static(
        128,
        "The width of the dense layer before the recurrent core, or none for no such layer.",
        low=1,
    )
    core_sizes: tuple[int, ...] = static(
        (64,), "The widths of the stacked LSTMs in the recurrent core.", low=1
    )
    head_size: int = static(
        64, "The width of the dense layer before the policy and value outputs.", low=1
    )
    reader: Reader = static(
        "lstm", "The encoder of the instruction. one-hot and none are for control experiments."
    )
    overlap: bool = inherited(PPO, "overlap")
    predict_bonus: bool = static(
        False, "Count the curiosity bonus as a reward in reward prediction."
    )

    @property
    def acts_with_lag(self) -> bool:
        return self.overlap

    def check(self, spec: Spec, devices: int = 1) -> None:
        if not isinstance(spec.action, spaces.Discrete):
            raise BadInput(f"unreal needs Discrete actions, but they are {spec.action}. Use ppo.")
        if (mission := mission_of(spec.obs)) is not None:
            if not isinstance(mission, spaces.MultiDiscrete):
                raise BadInput(
                    f'The observation "mission" is {mission}, but must be MultiDiscrete. '
                    "Give word ids, padded with 0."
                )
            if len(jax.tree.leaves(spec.obs)) == 1:
                raise BadInput('The only observation is "mission". Add something to see.')
        vision, side = vision_for(spec.obs, self.vision), frame_side(spec.obs, self.vision)
        if side < (smallest := VISIONS[vision].smallest_side):
            raise BadInput(
                f"The {vision} vision needs an image of at least {smallest} x {smallest}, channels "
                f"last, but the observation is {spec.obs}. Use vision auto."
            )
        if "pixels" in self.tasks and side < 4:
            raise BadInput(
                f"Pixel control needs an image of at least 4 x 4, but the observation is "
                f"{spec.obs}. Take pixels out of tasks."
            )
        needed = max(self.rollout_length, self.replay_length + 1)
        if self.active_tasks(spec) and self.replay_size < needed:
            raise BadInput(
                f"replay_size is {self.replay_size}, but must hold rollout_length and "
                f"replay_length + 1 steps. Make it at least {needed}."
            )

    def active_tasks(self, spec: Spec) -> dict[str, float]:
        """Returns each selected task's weight. The language task needs an instruction."""
        weights = {
            "autoencoder": self.autoencoder_weight,
            "language": self.language_weight,
            "reward": self.reward_weight,
            "value": self.value_replay_weight,
            "pixels": self.pixels_weight,
        }
        if mission_of(spec.obs) is None:
            del weights["language"]
        return {task: weight for task, weight in weights.items() if task in self.tasks}

    def network(self, spec: Spec) -> UnrealNetwork:
        return UnrealNetwork(
            spec,
            vision_for(spec.obs, self.vision),
            self.word_size,
            self.language_size,
            self.gate_vision,
            self.mixing_size,
            self.core_sizes,
            self.head_size,
            self.precision,
            self.reader,
        )

    def init(self, spec: Spec, key: Array) -> AgentState:
        tasks, memory = self.active_tasks(spec), self.initial_memory(spec)
        row = TimeStep.start(spaces.zeros(spec.obs))
        steps = jax.tree.map(lambda x: jnp.stack([x] * _REWARD_FRAMES), row)

        def call_heads(network: UnrealNetwork) -> None:
            unrolled = network(memory, steps)
            if "autoencoder" in tasks:
                network.predict_frame(unrolled.codes, spaces.zeros(spec.action, _REWARD_FRAMES))
            if "language" in tasks:
                network.predict_word(unrolled.codes)
            if "reward" in tasks:
                network.predict_reward(unrolled.codes)
            if "pixels" in tasks:
                network.cell_values(unrolled)

        params = self.network(spec).init(key, method=call_heads)["params"]
        replay = Replay.create(spec, self.num_envs, self.replay_size, memory) if tasks else None
        model = self.new_model(spec, params, self.make_optimizer())
        return AgentState(spec, {"model": model}, replay)

    def initial_memory(self, spec: Spec) -> PyTree:
        return tuple(empty_memory("lstm", size) for size in self.core_sizes)

    def noise(self, spec: Spec, key: Array) -> Array:
        return policy_noise(spec.action, key)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Acts, and records the incoming memory so that a replayed sequence can start anywhere."""
        params = state.shared["model"].params
        network = self.network(state.spec).bind({"params": params})
        row = timestep.replace(obs=self.inputs(params, timestep.obs))
        unrolled = network(memory, jax.tree.map(lambda x: x[None], row))
        action = unrolled.policy.mode() if greedy else unrolled.policy.perturbed(noise)
        if self.acts_with_lag:
            memory = WithLogProb(memory, unrolled.policy.log_prob(action)[0])
        return action[0], unrolled.memory, memory

    @updates_scales
    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        tasks, (uniform_key, skewed_key) = self.active_tasks(state.spec), jax.random.split(key)
        replay = state.per_env.add(trajectory) if tasks else None
        replayed = skewed = None
        if replay and tasks.keys() - {"reward"}:
            replayed = replay.sample(
                uniform_key, self.replay_samples, self.replay_length, axis_name
            )
        if replay and "reward" in tasks:
            skewed = replay.sample_skewed(
                skewed_key, self.replay_samples, _REWARD_FRAMES, axis_name
            )
        model, metrics = fit(
            functools.partial(self.loss, state.spec, axis_name),
            state.shared["model"],
            self.make_optimizer(progress),
            Batch(trajectory, replayed, skewed),
            axis_name=axis_name,
        )
        if skewed is not None:
            rewarding = earned(skewed.steps)[-1] != 0
            metrics["rewarding_samples"] = masked_mean(rewarding, skewed.valid[-1], axis_name)
        return state.replace(shared={"model": model}, per_env=replay), metrics

    def loss(
        self, spec: Spec, axis_name: str | None, params: PyTree, batch: Batch
    ) -> tuple[Array, Metrics]:
        """L = L_policy + value_weight * L_value - entropy_weight * H + sum(weight * L_task)."""
        network, tasks = self.network(spec).bind({"params": params}), self.active_tasks(spec)
        batch = Batch(*(window and self._prepared(params, window) for window in batch))  # type: ignore[arg-type]
        terms = device_shares(self.actor_critic(network, batch.fresh), batch.fresh, axis_name)
        if (window := batch.replayed) is not None:
            terms |= device_shares(self.replayed_tasks(network, window), window, axis_name)
        if (window := batch.skewed) is not None:
            terms |= device_shares(self.reward_prediction(network, window), window, axis_name)
        loss = terms["policy_loss"] + self.value_weight * terms["value_loss"]
        loss -= self.entropy_weight * terms["entropy"]
        return loss + sum(w * terms[f"{task}_task_loss"] for task, w in tasks.items()), terms

    def _prepared(self, params: PyTree, window: Trajectory) -> Trajectory:
        """Scales observations and rewards, which the replay buffer stores unscaled."""
        steps = self.scaled(window).steps
        return window.replace(steps=steps.replace(obs=self.inputs(params, steps.obs)))

    def actor_critic(self, network: UnrealNetwork, window: Trajectory) -> Metrics:
        unrolled = network(window.start_memory, window.steps)
        values, mask = unrolled.values, window.valid
        policy = acted_on(unrolled.policy)
        log_probs = policy.log_prob(window.action)
        if window.acting_log_probs is None:
            advantages, _ = window_gae(window, values, self.gamma, self.gae_lambda)
        else:
            advantages, _ = window_vtrace(window, values, log_probs, self.gamma, self.gae_lambda)
        return {
            "policy_loss": losses.policy_gradient_loss(log_probs, advantages, mask=mask),
            "value_loss": self.value_error(values, window),
            "entropy": masked_mean(policy.entropy(), mask),
        }

    def value_error(self, values: Array, window: Trajectory) -> Array:
        """mean((V - n-step return)^2), given the values at all of a sequence's time steps."""
        after = window.after
        returns = losses.n_step_returns(
            after.reward, values[1:], after.terminated, after.last, gamma=self.gamma
        )
        return 2 * losses.value_loss(values[:-1], returns, mask=window.valid)

    def replayed_tasks(self, network: UnrealNetwork, window: Trajectory) -> Metrics:
        """Computes the tasks' losses in one pass of the network, from the stored memory."""
        unrolled = network(jax.tree.map(lambda x: x[0], window.extras), window.steps)
        tasks, codes, mask = self.active_tasks(network.spec), acted_on(unrolled.codes), window.valid
        terms = {}
        if "autoencoder" in tasks:
            predicted = network.predict_frame(codes, window.action)
            rows, columns = predicted.shape[-3:-1]
            frames = unrolled.codes.frame[1:, :, :rows, :columns]
            terms["autoencoder"] = losses.frame_prediction_loss(predicted, frames, mask=mask)
        if "language" in tasks:
            words = window.before.obs["mission"]
            logits = network.predict_word(codes)
            terms["language"] = losses.word_prediction_loss(logits, words, mask=mask)
        if "value" in tasks:
            terms["value"] = self.value_error(unrolled.values, window)
        if "pixels" in tasks:
            terms["pixels"] = self.pixel_control(network, unrolled, window)
        return {f"{task}_task_loss": term for task, term in terms.items()}

    def pixel_control(
        self, network: UnrealNetwork, unrolled: Unrolled, window: Trajectory
    ) -> Array:
        area, cell = controlled_area(unrolled.codes.frame)
        q_values, after = network.cell_values(unrolled), window.after
        return losses.pixel_control_loss(
            q_values[:-1],
            q_values[1:],
            window.action,
            losses.pixel_change(area[:-1], area[1:], cell=cell),
            after.terminated,
            after.last,
            gamma=self.pixels_gamma,
            mask=window.valid,
        )

    def reward_prediction(self, network: UnrealNetwork, window: Trajectory) -> Metrics:
        """The loss for predicting, from three frames, the sign of the reward after the third."""
        logits = network.predict_reward(network.encode(window.before.obs))
        rewards, mask = earned(window.steps)[-1], window.valid[-1]
        return {"reward_task_loss": losses.reward_prediction_loss(logits, rewards, mask=mask)}
