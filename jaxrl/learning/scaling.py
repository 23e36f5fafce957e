"""Scaling of observations and rewards, so that an agent does not depend on their units.

The running statistics are stored with the parameters, in `params["scales"]`. Anything that holds
the parameters, such as a checkpoint or an export, therefore takes raw observations and gives values
in the units of the raw rewards.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl.learning.fit import Model
from jaxrl.learning.learner import Learner
from jaxrl.learning.statistics import Scales, Spread, is_image
from jaxrl.settings import static, traced
from jaxrl.spaces import Box, Space
from jaxrl.types import Agent, AgentState, Metrics, PyTree, Spec, Trajectory

__all__ = ["ScalingLearner", "updates_scales"]

SCALES = "scales"
Learn = TypeVar("Learn", bound=Callable[..., tuple[AgentState, Metrics]])


class ScalingLearner(Learner):
    """A learner that scales observations and rewards by their running statistics.

    A subclass stores the result of `new_model` as `state.shared["model"]`, and passes observations
    through `inputs` before its networks see them. It decorates its `learn` with `updates_scales`,
    and there passes the rollout through `scaled`.
    """

    scale_observations: bool = static(
        True,
        "Standardise each feature of the observation by its running statistics, except in images.",
    )
    scale_images: bool = static(
        False, "Standardise the pixels of images too, instead of dividing them by 255."
    )
    observation_clip: float = traced(
        10.0, "Clip standardised observations to this absolute value.", above=0
    )
    scale_rewards: bool = static(
        True, "Divide rewards by a running estimate of their typical size."
    )
    scales: Scales | None = None  # set only during `learn`, where `params` holds no statistics

    def new_scales(self, spec: Spec) -> Scales | None:
        return empty_scales(self, spec)

    def new_model(
        self, spec: Spec, params: PyTree, optimizer: optax.GradientTransformation
    ) -> Model:
        """Creates a `Model` as `Model.create` does, and adds empty running statistics."""
        return _with_scales(Model.create(params, optimizer), self.new_scales(spec))

    def inputs(self, params: PyTree, obs: PyTree) -> PyTree:
        """Standardises raw observations for the networks."""
        scales = params.get(SCALES, self.scales)
        return obs if scales is None else scales.standardize(obs, self.observation_clip)

    def outputs(self, params: PyTree, values: Array) -> Array:
        """Converts a network's values to raw reward units. During `learn` they stay scaled."""
        if (scales := params.get(SCALES)) is None:
            return values
        if scales.returns is not None:
            values = scales.returns.mean + scales.returns.std * values
        return values * self.unit(scales)

    def scaled(self, window: Trajectory) -> Trajectory:
        """Returns the rollout with scaled rewards, for use in `learn`. Observations stay raw."""
        if self.scales is None:
            return window
        rewards = window.steps.reward / self.unit(self.scales)
        return window.replace(steps=window.steps.replace(reward=rewards))

    def unit(self, scales: Scales) -> ArrayLike:
        """Returns the number by which rewards are divided."""
        return scales.reward_unit

    def seen(self, spec: Spec, window: Trajectory) -> Trajectory:
        """Returns the rollout with its observations in the layout that the networks expect."""
        return window


def updates_scales(learn: Learn) -> Learn:
    """Decorates a `learn` method so that each rollout updates the running statistics.

    The method receives a model without the statistics, so the optimiser cannot train them.
    """

    @functools.wraps(learn)
    def wrapped(
        self: ScalingLearner,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        model = state.shared["model"]
        weights = dict(model.params)
        if (before := weights.pop(SCALES, None)) is None:
            return learn(self, state, trajectory, key, progress, axis_name)
        scales = taken_in(before, self.seen(state.spec, trajectory), axis_name)
        agent = self.replace(scales=scales.for_learning(before))
        state = state.replace(shared=state.shared | {"model": model._replace(params=weights)})
        state, metrics = learn(agent, state, trajectory, key, progress, axis_name)
        if scales.returns is not None:
            scales = scales._replace(returns=state.shared["returns"])
        shared = state.shared | {"model": _with_scales(state.shared["model"], scales)}
        if scales.rewards is not None:
            metrics = metrics | {"reward_unit": jnp.asarray(self.unit(scales))}
        return state.replace(shared=shared), metrics

    return wrapped  # type: ignore[return-value]


def empty_scales(agent: Agent, spec: Spec) -> Scales | None:
    """Creates the statistics that an agent's settings ask for, or None if nothing is scaled."""

    def setting(name: str) -> Any:
        return getattr(agent, name, None)

    def spread(space: Space) -> Spread | None:
        if not setting("scale_observations") or not isinstance(space, Box) or space.dtype == bool:
            return None
        # A custom module may use integer observations as indices into an embedding.
        has_module = setting("module") is not None or setting("critic_module") is not None
        is_index = has_module and space.dtype.kind in "iu" and space.dtype != np.uint8
        is_kept = (is_image(space) or is_index) and not setting("scale_images")
        return None if is_kept else Spread.create(space.shape)

    rewards = Spread.create() if setting("scale_rewards") else None
    scales = Scales(jax.tree.map(spread, spec.obs), rewards)
    return scales if jax.tree.leaves(scales) else None


def taken_in(scales: Scales, window: Trajectory, axis_name: str | None) -> Scales:
    """Returns the statistics updated with a rollout."""
    return scales.update(window.before.obs, window.after.reward, living(window), axis_name)


def living(window: Trajectory) -> Array:
    """[T, B, *A]: the mask of valid transitions of agents that are alive."""
    before = window.before
    valid = jnp.broadcast_to(window.valid.T, before.reward.T.shape).T
    return valid if before.alive is None else valid & before.alive


def _with_scales(model: Model, scales: Any) -> Model:
    return model if scales is None else model._replace(params=model.params | {SCALES: scales})
