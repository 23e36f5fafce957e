"""The base class of agents that wrap another agent, as an optax wrapper wraps an optimiser."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

from jax import Array
from jax.typing import ArrayLike

from jaxrl.types import Agent, AgentState, Metrics, PyTree, Spec, Stage, TimeStep, Trajectory


class AgentWrapper(Agent):
    """An agent that forwards every call to the agent that it wraps.

    Each part of its state is a dict, with the wrapped agent's part under "inner" and the wrapper's
    under "own".
    """

    agent: Agent
    switch: ClassVar[str] = ""  # its flag, and the prefix of its settings' flags

    @property
    def multi_agent(self) -> bool:
        return self.agent.multi_agent

    @property
    def plays_teams(self) -> bool:
        return self.agent.plays_teams

    @property
    def acts_with_lag(self) -> bool:
        return self.agent.acts_with_lag

    @property
    def wrapped(self) -> Agent:
        """The wrapped agent, with any settings that the wrapper changes."""
        return self.agent

    def __getattr__(self, name: str) -> Any:
        """Looks up an attribute that the wrapper lacks on the wrapped agent."""
        if name in ("agent", "wrapped") or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some settings changed.

        If both the wrapper and the wrapped agent have a setting, its name refers to the wrapped
        agent's, as on the command line. The wrapper's settings can also be given by the names of
        their flags, such as `normalize_rewards_clip`.
        """
        agent = changes.pop("agent", self.agent)
        own, taken = {}, _setting_names(agent)
        for name in vars(self):
            if (flag := f"{self.switch}_{name}") in changes:
                own[name] = changes.pop(flag)
            elif name in changes and name not in taken:
                own[name] = changes.pop(name)
        return super().replace(agent=agent.replace(**changes) if changes else agent, **own)

    def inner_spec(self, spec: Spec) -> Spec:
        """The environment as the wrapped agent sees it."""
        return spec

    def inner(self, state: AgentState) -> AgentState:
        """The wrapped agent's state."""
        per_env = state.per_env and state.per_env["inner"]
        return AgentState(self.inner_spec(state.spec), state.shared["inner"], per_env)

    @staticmethod
    def outer(spec: Spec, inner: AgentState, shared: PyTree, per_env: PyTree = None) -> AgentState:
        """Builds the wrapper's state from the wrapped agent's state and the wrapper's own parts."""
        return AgentState(
            spec, {"inner": inner.shared, "own": shared}, {"inner": inner.per_env, "own": per_env}
        )

    def learn_inner(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        """Calls the wrapped agent's `learn`, and returns that agent's new state and metrics."""
        return self.wrapped.learn(self.inner(state), trajectory, key, progress, axis_name)

    def batch_shape(self, spec: Spec) -> tuple[int, int]:
        return self.agent.batch_shape(self.inner_spec(spec))

    def check(self, spec: Spec, devices: int = 1) -> None:
        self.wrapped.check(self.inner_spec(spec), devices)

    def initial_memory(self, spec: Spec) -> PyTree:
        return self.wrapped.initial_memory(self.inner_spec(spec))

    def noise(self, spec: Spec, key: Array) -> PyTree:
        return self.wrapped.noise(self.inner_spec(spec), key)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        return self.wrapped.act(self.inner(state), memory, timestep, noise, greedy)

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Any, Array | None]:
        return self.wrapped.policy_and_value(self.inner(state), memory, timestep)

    def stages(self, steps: int) -> list[Stage]:
        """The wrapped agent's stages, of which only the last is wrapped."""
        *earlier, last = self.agent.stages(steps)
        hand_over = last.hand_over and functools.partial(self._hand_over, last.hand_over)
        return [*earlier, last._replace(agent=self.replace(agent=last.agent), hand_over=hand_over)]

    def _hand_over(
        self, hand_over: Callable[..., AgentState], previous: AgentState, fresh: AgentState
    ) -> AgentState:
        inner = hand_over(previous, self.inner(fresh))
        return self.outer(fresh.spec, inner, fresh.shared["own"], fresh.per_env["own"])


def innermost(agent: Agent) -> Agent:
    """The agent inside all wrappers."""
    return innermost(agent.agent) if isinstance(agent, AgentWrapper) else agent


def _setting_names(agent: Agent) -> set[str]:
    """Returns the names of the settings of an agent and of all agents that it wraps."""
    inner = _setting_names(agent.agent) if isinstance(agent, AgentWrapper) else set()
    return inner | set(vars(agent))
