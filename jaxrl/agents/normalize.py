"""Running normalisation of observations and of rewards, as wrappers around any agent.

The wrappers are meant for agents with no scaling of their own. If the wrapped agent does have its
own, nothing is scaled twice.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.agents.imitation.student import Student
from jaxrl.errors import BadInput
from jaxrl.learning.scaling import living
from jaxrl.learning.statistics import RunningMoments
from jaxrl.learning.wrapper import AgentWrapper, innermost
from jaxrl.settings import traced
from jaxrl.spaces import Box, Space, like
from jaxrl.tuning.scans import episode_sums
from jaxrl.types import Agent, AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory


class NormalizeObservations(AgentWrapper):
    """Standardise all Box observations, images too, by their running mean and variance.

    The statistics change only after an update, so the agent learns from the same inputs that it
    acted on. Evaluation does not change them. If the agent has `scale_observations` on, the wrapper
    leaves the scaling to it.
    """

    switch = "normalize_observations"
    clip: float = traced(10.0, "Clip standardised observations to this absolute value.", above=0)

    @property
    def delegates(self) -> bool:
        return getattr(self.agent, "scale_observations", False)

    @property
    def wrapped(self) -> Agent:
        if self.delegates:
            return self.agent.replace(scale_images=True, observation_clip=self.clip)
        return self.agent

    @property
    def unroll(self) -> Any:
        if not self.delegates:
            raise BadInput(
                "The wrapper holds the statistics, so `unroll` would skip them. Call the `unroll` "
                "of wrapper.agent on wrapper.normalized(state.agent, steps)."
            )
        return self.wrapped.unroll  # type: ignore[attr-defined]

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        if not self.delegates and isinstance(innermost(self), Student):
            raise BadInput(
                "A teacher and a dataset have raw observations, which normalize_observations would "
                "hide from the student. Turn scale_observations on."
            )
        if not self.delegates:
            _refuse_replay(self.agent, self.switch, "scale_observations")
            if getattr(self.agent, "recognises_observations", False):
                raise BadInput(
                    "With normalize_observations, the episodic bonus would not recognise an "
                    "observation from an earlier rollout. Use scale_observations."
                )

    def inner_spec(self, spec: Spec) -> Spec:
        if self.delegates:
            return spec
        obs, state = jax.tree.map(
            lambda s: like(s, s.shape, jnp.float32) if isinstance(s, Box) else s,
            (spec.obs, spec.state),
        )
        return dataclasses.replace(spec, obs=obs, state=state)

    def init(self, spec: Spec, key: Array) -> AgentState:
        if self.delegates:
            return self.outer(spec, self.wrapped.init(spec, key), None)
        moments = jax.tree.map(
            lambda s: RunningMoments.create(s.shape) if isinstance(s, Box) else None, spec.obs
        )
        if spec.state is not None:
            moments = {"obs": moments, "state": RunningMoments.create(spec.state.shape)}
        return self.outer(spec, self.agent.init(self.inner_spec(spec), key), moments)

    def normalized(self, state: AgentState, steps: TimeStep) -> TimeStep:
        """Returns the time steps as the wrapped agent sees them."""
        if self.delegates:
            return steps

        def scale(x: Array, moments: RunningMoments | None) -> Array:
            return x if moments is None else jnp.clip(moments.normalize(x), -self.clip, self.clip)

        of_obs, of_state = _moments(state)
        if of_state is not None and "state" in steps.labels:  # absent in an exported policy
            labels = steps.labels | {"state": scale(steps.labels["state"], of_state)}
            steps = steps.replace(labels=labels)
        return steps.replace(obs=jax.tree.map(scale, steps.obs, of_obs))

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        return super().act(state, memory, self.normalized(state, timestep), noise, greedy)

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Any, Array | None]:
        return super().policy_and_value(state, memory, self.normalized(state, timestep))

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        seen = trajectory.replace(steps=self.normalized(state, trajectory.steps))
        inner, metrics = self.learn_inner(state, seen, key, progress, axis_name)
        if self.delegates:
            return self.outer(state.spec, inner, None), metrics
        mask = living(trajectory)

        def update(_: Space, x: Array, moments: Any) -> RunningMoments | None:
            return None if moments is None else moments.update(x, mask, axis_name)

        (of_obs, of_state), before = _moments(state), trajectory.before
        moments = jax.tree.map(update, state.spec.obs, before.obs, of_obs)
        if of_state is not None:
            of_state = of_state.update(before.labels["state"], trajectory.valid, axis_name)
            moments = {"obs": moments, "state": of_state}
        return self.outer(state.spec, inner, moments), metrics


class NormalizeRewards(AgentWrapper):
    """Divide rewards by the running standard deviation of the discounted return.

    Reported returns stay unscaled. An agent with `scale_rewards` on divides the rewards itself, so
    the wrapper only clips them. What the original IC3Net code calls normalising rewards is
    `standardize_advantages` here.
    """

    switch = "normalize_rewards"
    gamma: float | None = traced(
        None,
        "The discount factor of the return that scales rewards. With none, it uses the agent's "
        "gamma.",
        low=0,
        high=1,
    )
    clip: float = traced(10.0, "Clip scaled rewards to this absolute value.", above=0)

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        _refuse_replay(self.agent, self.switch, "scale_rewards")
        self.discount()

    def discount(self) -> float:
        gamma = getattr(self.agent, "gamma", None) if self.gamma is None else self.gamma
        if gamma is None:
            raise BadInput("This agent has no gamma to follow. Set normalize_rewards_gamma.")
        return gamma

    def init(self, spec: Spec, key: Array) -> AgentState:
        agents = () if spec.agents is None else (spec.agents,)
        returns = jnp.zeros((self.batch_shape(spec)[1], *agents), jnp.float32)
        return self.outer(spec, self.agent.init(spec, key), RunningMoments.create(), returns)

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        after = trajectory.after
        ends = jnp.broadcast_to(after.last.T, after.reward.T.shape).T
        returns, running = episode_sums(state.per_env["own"], after.reward, ends, self.discount())
        moments = state.shared["own"].update(returns, living(trajectory), axis_name)
        rewards = jnp.clip(trajectory.steps.reward / moments.std, -self.clip, self.clip)
        if getattr(self.agent, "scale_rewards", False):
            limit = self.clip * moments.std
            rewards = jnp.clip(trajectory.steps.reward, -limit, limit)
        scaled = trajectory.replace(steps=trajectory.steps.replace(reward=rewards))
        inner, metrics = self.learn_inner(state, scaled, key, progress, axis_name)
        return self.outer(state.spec, inner, moments, running), metrics

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Any, Array | None]:
        policy, value = super().policy_and_value(state, memory, timestep)
        if value is None or getattr(self.agent, "scale_rewards", False):
            return policy, value
        return policy, value * state.shared["own"].std


def _moments(state: AgentState) -> tuple[PyTree, RunningMoments | None]:
    """Returns the running moments of the observations and of a team's global state."""
    own = state.shared["own"]
    return (own, None) if state.spec.state is None else (own["obs"], own["state"])


def _refuse_replay(agent: Agent, switch: str, setting: str) -> None:
    if getattr(agent, "needs_raw_rows", False):
        raise BadInput(
            f"With {switch}, this agent's replay would mix old scales with new. Use {setting}."
        )
