"""I2A's second stage: a frozen baseline plays, and the environment model learns from it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.a2c import A2C
from jaxrl.errors import BadInput
from jaxrl.learning.fit import Model, device_share, fit
from jaxrl.learning.learner import Learner
from jaxrl.losses.masking import masked_mean
from jaxrl.networks.environment_model import EnvironmentModel
from jaxrl.settings import static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory

_LABELS = ("cells", "events", "follows")


class ModelFitting(Learner):
    """The model's weights are `state.shared["environment_model"]`."""

    baseline: A2C = A2C()
    channels: int = static(64, "The environment model's width.", low=4)
    blocks: int = static(2, "The environment model's blocks.", low=1)
    wide_kernel: int = static(10, "The side of the kernel in a block's wide branch.", low=1)
    head_size: int = static(256, "The width of the layer before each cell's class.", low=1)
    event_weight: float = traced(0.1, "The weight of the event loss beside the frame's.", low=0)
    exploration: float = traced(
        0.1, "The share of random actions in the play that the model learns from.", low=0, high=1
    )

    def network(self, spec: Spec) -> EnvironmentModel:
        assert isinstance(spec.action, spaces.Discrete)
        classes, events = (len(spec.constants[name]) for name in ("palette", "event_rewards"))
        sizes = self.channels, self.blocks, self.wide_kernel, self.head_size
        return EnvironmentModel(spec.action.n, classes, events, *sizes, self.precision)

    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        return self.network(spec).init(key, *spaces.zeros((spec.obs, spec.action)))["params"]

    def predict(self, spec: Spec, params: PyTree, frame: Array, action: Array) -> PyTree:
        """The logits of the next frame's cells, and of the events on the way."""
        return self.network(spec).apply({"params": params}, frame, action)

    def init(self, spec: Spec, key: Array) -> AgentState:
        baseline_key, model_key = jax.random.split(key)
        model = Model.create(self.initial_params(spec, model_key), self.make_optimizer())
        return AgentState(spec, _shared(self.baseline.init(spec, baseline_key).shared, model))

    @staticmethod
    def take_baseline(previous: AgentState, fresh: AgentState) -> AgentState:
        return fresh.replace(shared=fresh.shared | {"baseline": previous.shared})

    def noise(self, spec: Spec, key: Array) -> PyTree:
        policy_key, explore_key, action_key = jax.random.split(key, 3)
        explores = jax.random.bernoulli(explore_key, self.exploration)
        return self.baseline.noise(spec, policy_key), explores, action_key

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Imagination tries every action, so the model must also see those the baseline shuns."""
        policy_noise, explores, action_key = noise
        spec, playing = state.spec, state.replace(shared=state.shared["baseline"])
        no_memory = self.baseline.initial_memory(spec)
        action, _, _ = self.baseline.act(playing, no_memory, timestep, policy_noise, greedy)
        random = spaces.sample(spec.action, action_key, timestep.action_mask)
        return jnp.where(explores, random, action), memory, ()

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        loss = functools.partial(self.loss, state.spec, axis_name)
        model = Model(state.shared["environment_model"], state.shared["optimizer"])
        optimizer = self.make_optimizer(progress)
        model, metrics = fit(loss, model, optimizer, trajectory, axis_name=axis_name)
        return state.replace(shared=_shared(state.shared["baseline"], model)), metrics

    def loss(
        self, spec: Spec, axis_name: str | None, params: PyTree, trajectory: Trajectory
    ) -> tuple[Array, Metrics]:
        """L = frame loss + event_weight * event loss. Deaths and new levels have no frame loss.

        Each batch is new to the model, so the accuracies are held-out figures.
        """
        before, truth, valid = trajectory.before, trajectory.after.labels, trajectory.valid
        if missing := [name for name in _LABELS if name not in truth]:
            raise BadInput(
                f"i2a's model learns from the labels {', '.join(_LABELS)}, but the time steps lack "
                f"{', '.join(missing)}. Add them in reset and in step."
            )
        cells, events = self.predict(spec, params, before.obs, trajectory.action)
        follows = valid & truth["follows"]
        frame_loss = losses.next_frame_loss(cells, truth["cells"], mask=follows)
        frame_loss *= device_share(follows, axis_name)
        event_loss = losses.event_loss(events, truth["events"], mask=valid)
        event_loss *= device_share(valid, axis_name)
        metrics = {"frame_loss": frame_loss, "event_loss": event_loss}
        for prefix, guess in (("", cells.argmax(-1)), ("copy_", before.labels["cells"])):
            for name, classes in spec.constants.get("sprites", ()):
                accuracy = placement_accuracy(guess, truth["cells"], classes, follows, axis_name)
                metrics[f"{prefix}{name}_accuracy"] = accuracy
        return frame_loss + self.event_weight * event_loss, metrics


def placement_accuracy(
    guess: Array, cells: Array, classes: tuple[int, ...], mask: Array, axis_name: str | None
) -> Array:
    """Of the frames that show these classes, the share in which `guess` has them in exactly the
    right cells. It is NaN if there are none."""
    guessed, shown = ((x[..., None] == jnp.array(classes)).any(-1) for x in (guess, cells))
    counted = mask & shown.any((-2, -1))
    right = counted & (guessed == shown).all((-2, -1))
    return masked_mean(right, None, axis_name) / masked_mean(counted, None, axis_name)


def _shared(baseline: PyTree, model: Model) -> dict[str, PyTree]:
    params, optimizer_state = model
    return {"baseline": baseline, "environment_model": params, "optimizer": optimizer_state}
