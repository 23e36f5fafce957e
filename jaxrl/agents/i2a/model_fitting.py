"""I2A's second stage, in which a frozen baseline acts and the environment model learns."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.a2c import A2C
from jaxrl.agents.i2a.environment_model import EnvironmentModel
from jaxrl.agents.i2a.sprites import likeliest_cells, placement_accuracy
from jaxrl.errors import BadInput
from jaxrl.learning.fit import Model, device_share, fit
from jaxrl.learning.learner import Learner
from jaxrl.settings import static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory

_LABELS = ("cells", "events", "follows")

Past = tuple[Array, ...]  # with `history`, a moving average of the earlier frames; else empty


class ModelFitting(Learner):
    """The agent that trains the model, whose parameters are `state.shared["environment_model"]`."""

    baseline: A2C = A2C()
    channels: int = static(64, "The number of channels in the environment model.", low=4)
    blocks: int = static(2, "The number of blocks in the environment model.", low=1)
    wide_kernel: int = static(
        10, "The kernel size of the wide branch in each of the environment model's blocks.", low=1
    )
    head_size: int = static(
        256, "The width of the environment model's layer before the class of each cell.", low=1
    )
    event_weight: float = traced(
        0.1, "The weight of the event loss, relative to the frame loss.", low=0
    )
    exploration: float = traced(
        0.1,
        "The fraction of random actions in the data that the environment model learns from.",
        low=0,
        high=1,
    )
    history: float | None = traced(
        None,
        "If set, the model also sees a moving average of the earlier frames, with this decay. "
        "0 gives only the previous frame.",
        low=0,
        below=1,
    )
    pools_events: bool = static(
        False,
        "Predict events from each channel's maximum over the grid, so that what is learned holds "
        "for all cells.",
    )
    counts_sprites: bool = static(
        False,
        "In imagined frames, draw as many copies of each sprite as the model expects, in the most "
        "likely cells.",
    )

    def network(self, spec: Spec) -> EnvironmentModel:
        assert isinstance(spec.action, spaces.Discrete)
        classes, events = (len(spec.constants[name]) for name in ("palette", "event_rewards"))
        sizes = self.channels, self.blocks, self.wide_kernel, self.head_size, self.pools_events
        return EnvironmentModel(spec.action.n, classes, events, *sizes, self.precision)

    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        frame, action = spaces.zeros((spec.obs, spec.action))
        seen = with_past(frame, self.initial_memory(spec))
        return self.network(spec).init(key, seen, action)["params"]

    def initial_memory(self, spec: Spec) -> Past:
        return () if self.history is None else (spaces.zeros(spec.obs),)

    def recall(self, memory: PyTree, timestep: TimeStep) -> tuple[PyTree, Past]:
        """Returns the next memory, and the average of the frames before this time step.

        At the start of an episode, that average is the first frame itself.
        """
        if self.history is None:
            return memory, ()
        past = (jnp.where(timestep.first[..., None, None, None], timestep.obs, memory[0]),)
        return self.faded(past, timestep.obs), past

    def faded(self, past: Past, frame: Array) -> Past:
        """Updates the moving average of the earlier frames with this frame."""
        if self.history is None:
            return ()
        return tuple(frame + self.history * (mean - frame) for mean in past)

    def predict(self, spec: Spec, params: PyTree, frame: Array, action: Array) -> PyTree:
        """Returns the logits of the next frame's cells, and of the events during the step."""
        return self.network(spec).apply({"params": params}, frame, action)

    def painted(self, spec: Spec, logits: Array) -> Array:
        """Chooses each imagined cell's class: [..., H, W, classes] -> [..., H, W]."""
        sprites = spec.constants.get("sprites", ()) if self.counts_sprites else ()
        return likeliest_cells(logits, [classes for _, classes in sprites])

    def init(self, spec: Spec, key: Array) -> AgentState:
        baseline_key, model_key = jax.random.split(key)
        baseline = self.baseline.init(spec, baseline_key).shared
        return AgentState(spec, {"baseline": baseline, **self.learnable(spec, model_key)})

    def learnable(self, spec: Spec, key: Array) -> dict[str, PyTree]:
        """The entries of `shared` that `learn` needs: a new model, and its optimiser's state."""
        return _entries(Model.create(self.initial_params(spec, key), self.make_optimizer()))

    def noise(self, spec: Spec, key: Array) -> PyTree:
        policy_key, explore_key, action_key = jax.random.split(key, 3)
        explores = jax.random.bernoulli(explore_key, self.exploration)
        return self.baseline.noise(spec, policy_key), explores, action_key

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Follows the baseline, with some random actions.

        Imagination tries every action, so the model must also see those that the baseline avoids.
        """
        policy_noise, explores, action_key = noise
        spec, playing = state.spec, state.replace(shared=state.shared["baseline"])
        no_memory = self.baseline.initial_memory(spec)
        action, _, _ = self.baseline.act(playing, no_memory, timestep, policy_noise, greedy)
        random = spaces.sample(spec.action, action_key, timestep.action_mask)
        return jnp.where(explores, random, action), self.recall(memory, timestep)[0], ()

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        """Updates only the model's two entries of `shared`, so the last stage can call it too."""
        loss = functools.partial(self.loss, state.spec, axis_name)
        model = Model(state.shared["environment_model"], state.shared["optimizer"])
        optimizer = self.make_optimizer(progress)
        model, metrics = fit(loss, model, optimizer, trajectory, axis_name=axis_name)
        return state.replace(shared=state.shared | _entries(model)), metrics

    def loss(
        self, spec: Spec, axis_name: str | None, params: PyTree, trajectory: Trajectory
    ) -> tuple[Array, Metrics]:
        """L = frame loss + event_weight * event loss. Deaths and new levels have no frame loss.

        The model has not yet trained on the batch, so the accuracies are those on held-out data.
        """
        before, truth, valid = trajectory.before, trajectory.after.labels, trajectory.valid
        if missing := [name for name in _LABELS if name not in truth]:
            raise BadInput(
                f"i2a's model learns from the labels {', '.join(_LABELS)}, but the time steps lack "
                f"{', '.join(missing)}. Add them in reset and in step."
            )
        past = jax.lax.scan(self.recall, trajectory.start_memory, before)[1]
        cells, events = self.predict(spec, params, with_past(before.obs, past), trajectory.action)
        follows = valid & truth["follows"]
        frame_loss = losses.next_frame_loss(cells, truth["cells"], mask=follows)
        frame_loss *= device_share(follows, axis_name)
        event_loss = losses.event_loss(events, truth["events"], mask=valid)
        event_loss *= device_share(valid, axis_name)
        metrics = {"frame_loss": frame_loss, "event_loss": event_loss}
        guesses = {"": self.painted(spec, jax.lax.stop_gradient(cells))}
        for prefix, guess in (guesses | {"copy_": before.labels["cells"]}).items():
            for name, classes in spec.constants.get("sprites", ()):
                accuracy = placement_accuracy(guess, truth["cells"], classes, follows, axis_name)
                metrics[f"{prefix}{name}_accuracy"] = accuracy
        return frame_loss + self.event_weight * event_loss, metrics


def with_past(frame: Array, past: Past) -> Array:
    """Builds the model's input: the frame, and the earlier frames' average minus the frame.

    The difference is zero where nothing moved.
    """
    return jnp.concatenate([frame, *(mean - frame for mean in past)], -1)


def _entries(model: Model) -> dict[str, PyTree]:
    return {"environment_model": model.params, "optimizer": model.optimizer_state}
