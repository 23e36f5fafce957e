"""The base of agents that wrap another, as an optax wrapper does an optimiser."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

from jax import Array
from jax.typing import ArrayLike

from jaxrl.types import Agent, AgentState, Metrics, PyTree, Spec, Stage, TimeStep, Trajectory


class AgentWrapper(Agent):
    """Passes everything on. Each part of its state is {"inner": the agent's, "own": its own}."""

    agent: Agent

    @property
    def multi_agent(self) -> bool:
        return self.agent.multi_agent

    @property
    def plays_teams(self) -> bool:
        return self.agent.plays_teams

    @property
    def acts_with_lag(self) -> bool:
        return self.agent.acts_with_lag

    def __getattr__(self, name: str) -> Any:
        """A setting that the wrapper lacks is the wrapped agent's."""
        if name == "agent" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.agent, name)

    def replace(self, **changes: Any) -> Self:
        """Settings that the wrapper lacks are changed in the wrapped agent."""
        own = {name: changes.pop(name) for name in vars(self) if name in changes}
        agent = own.pop("agent", self.agent)
        for name in own.keys() & _setting_names(agent):
            warnings.warn(
                f"{name} is ambiguous: this changes that of {type(self).__name__}, not that of the "
                f"agent inside. To say which, use dataclasses.replace(wrapper, {name}=...) or "
                f"wrapper.replace(agent=wrapper.agent.replace({name}=...)).",
                stacklevel=2,
            )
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
        """This wrapper's state, from the wrapped agent's and its own."""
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
        """Lets the wrapped agent learn, and returns its own new state."""
        return self.agent.learn(self.inner(state), trajectory, key, progress, axis_name)

    def batch_shape(self, spec: Spec) -> tuple[int, int]:
        return self.agent.batch_shape(self.inner_spec(spec))

    def check(self, spec: Spec, devices: int = 1) -> None:
        self.agent.check(self.inner_spec(spec), devices)

    def initial_memory(self, spec: Spec) -> PyTree:
        return self.agent.initial_memory(self.inner_spec(spec))

    def noise(self, spec: Spec, key: Array) -> PyTree:
        return self.agent.noise(self.inner_spec(spec), key)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        return self.agent.act(self.inner(state), memory, timestep, noise, greedy)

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


def _setting_names(agent: Agent) -> set[str]:
    """Those of an agent and of all that it wraps."""
    inner = _setting_names(agent.agent) if isinstance(agent, AgentWrapper) else set()
    return inner | set(vars(agent))
