"""What every collector does."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from jax import Array
from jax.typing import ArrayLike

from jaxrl.training import keys
from jaxrl.training.keys import Use
from jaxrl.training.persistent import share_persistent
from jaxrl.training.rollout import Play, empty_memories, empty_sums
from jaxrl.types import Actors, Agent, AgentState, Env, PyTree, TrainState, Trajectory

Carry = TypeVar("Carry")
Function = Callable[..., Any]
# One iteration of a chunk: (index, state, totals) -> (state, totals, window).
Update = Callable[[Array, TrainState, Any], tuple[TrainState, Any, Trajectory]]


class Collector(abc.ABC):
    """Plays B copies of one environment."""

    max_runs: ClassVar[int]  # that can share one program
    compiles_early: ClassVar[bool]  # a chunk can be compiled before its environments start
    evaluates_slowly: ClassVar[bool]  # an evaluation may take longer than the training did
    waits_for_host: ClassVar[bool]  # so learning can go on meanwhile

    def __init__(self, env: Env) -> None:
        self.env = env

    # Playing

    def start(self, agent: Agent, key: Array, indices: Array) -> Actors:
        """New episodes and empty memories for the environments with these global indices."""
        state, timestep = self.reset(keys.per_env(keys.from_user(key), Use.START, indices), 0.0)
        memory = empty_memories(agent, self.env, len(indices))
        return Actors(share_persistent(state, state), timestep, memory, empty_sums(timestep))

    @abc.abstractmethod
    def collect(
        self,
        agent: Agent,
        state: AgentState,
        actors: Actors,
        key: Array,
        progress: ArrayLike,
        device: ArrayLike = 0,
    ) -> tuple[Actors, Trajectory]:
        """Plays one window in the environments of the given device."""

    @abc.abstractmethod
    def reset(self, keys: Array, progress: ArrayLike) -> Play:
        """Starts one episode for each of [B] keys."""

    @abc.abstractmethod
    def step(self, play: Play, actions: Array, keys: Array, progress: ArrayLike) -> Play:
        """Steps [B] environments. What follows an episode's last row is no part of it."""

    @abc.abstractmethod
    def likeness(self) -> Env:
        """An environment with the same shapes, which can be traced without starting anything."""

    # Saving and going on

    @abc.abstractmethod
    def initial(self, agent: Agent, key: Array) -> Actors | None:
        """The actors of a new run, as far as they can be saved. It can be traced."""

    @abc.abstractmethod
    def saved(self, state: TrainState) -> TrainState:
        """What can be copied out of a state and stored."""

    def resumed(self, agent: Agent, state: TrainState, key: Array) -> TrainState:
        """A saved state, ready to train on. `key` starts whatever could not be saved."""
        self.open(agent, key)
        return self.live(state)

    @abc.abstractmethod
    def open(self, agent: Agent, key: Array, processes: int = 1) -> None:
        """Starts this process's share of what `saved` leaves out, unless that is running."""

    @abc.abstractmethod
    def live(self, state: TrainState, leading_axes: int = 0) -> TrainState:
        """The reverse of `saved`, after `open`. `state` may have leading axes of size 1."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees what `open` started. No program that was compiled for it may run afterwards."""

    # Running programs

    @abc.abstractmethod
    def surfacing(self, program: Function) -> Function:
        """A compiled program that collects, such that the environment's errors are raised."""

    @abc.abstractmethod
    def repeat(
        self, update: Update, state: TrainState, totals: Any, span: Array
    ) -> tuple[TrainState, Any, Trajectory | None]:
        """Runs iterations span[0] to span[1]. Also returns a window, if `last_window` needs it."""

    @abc.abstractmethod
    def last_good(
        self, start: TrainState, stopped: TrainState, replay: Callable[[], TrainState]
    ) -> TrainState:
        """The state before a fault, given the chunk's two ends and a way to run it up to there."""

    @abc.abstractmethod
    def last_window(self, kept: PyTree, replay: Callable[[], Trajectory]) -> Trajectory:
        """The window of a fault, given what `repeat` kept and a way to collect it again."""

    # Evaluating

    @abc.abstractmethod
    def jit(self, function: Function, static_argnums: tuple[int, ...]) -> Function:
        """The fastest form of a function that calls `reset`, `step` or `loop`."""

    @abc.abstractmethod
    def precompiled(self, function: Function, *arguments: Any) -> Function:
        """The same, compiled now for such arguments, if at all."""

    @abc.abstractmethod
    def loop(self, goes_on: Function, step: Callable[[Carry], Carry], start: Carry) -> Carry:
        """`jax.lax.while_loop`, for a body that steps the environments."""

    def in_rounds(
        self, agent: Agent, play: Function, key: Array, episodes: int
    ) -> dict[str, Array]:
        """The figures of that many episodes. `play(key, count)` gives the games of some at once."""
        return play(key, episodes).figures

    def reported(self, figures: dict[str, Array]) -> dict[str, Array]:
        """What to give out of an evaluation's figures. A spec may add a "score" of them all."""
        score = self.env.spec.constants.get("score")
        return figures | {"score": score(figures)} if callable(score) else figures

    # Laying runs out

    @abc.abstractmethod
    def free_devices(self, limit: int | None) -> int | None:
        """The most devices that a run may choose among, or None if it has no choice."""

    @abc.abstractmethod
    def choose_devices(self, wanted: int | None, runs: int) -> tuple[int, bool]:
        """How many devices to use, and whether they split each run's environments or the runs."""
