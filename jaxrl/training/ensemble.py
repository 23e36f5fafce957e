"""The shapes, memory use, initial state and evaluation of runs that share a compiled program."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl.training.abstract import abstract_env
from jaxrl.training.checks import footprint
from jaxrl.training.evaluation import evaluate
from jaxrl.training.loop import collector_for
from jaxrl.training.sharding import Sharding
from jaxrl.training.stacking import over_runs, select, stack
from jaxrl.training.trainer import handed_over, initial_state, stage_key
from jaxrl.tuning.choice import for_program
from jaxrl.tuning.compiler import compiler_options, one_off_options
from jaxrl.tuning.devices import choose_devices
from jaxrl.tuning.memory import separate_memories
from jaxrl.types import Agent, Env, Stage, TrainState


class Ensemble:
    """A set of runs that differ only in their seeds and float settings."""

    def __init__(
        self,
        agents: Sequence[Agent],
        envs: Sequence[Env],
        seeds: Sequence[int],
        devices: int | None,
    ) -> None:
        self.runs = len(seeds)
        self.agents = jax.tree.map(lambda x: x.astype(np.float32), stack(agents))
        self.envs = stack(envs)
        # The data of jax.random.PRNGKey(seed), so that a seed means the same here and in Python.
        self.keys = np.array([[0, seed] for seed in seeds], np.uint32)
        self.collector: Any = collector_for(select(self.envs, 0))
        self.on_host = envs[0].on_host
        self.sharding = Sharding(self.runs, *choose_devices(devices, self.runs, self.on_host))
        self.devices = self.sharding.devices
        self.compile_seconds = 0.0
        rows = self.runs * math.prod(agents[0].batch_shape(envs[0].spec))
        self.tuning = for_program(rows, self.devices)
        self._evaluators: dict[tuple[int, int, int], Callable[..., Any]] = {}

    @functools.cached_property
    def template(self) -> TrainState:
        """The shapes of one run's state."""
        return initial_state.eval_shape(*select((self.agents, self.envs, self.keys), 0))

    def footprint(self) -> int:
        """Returns one run's bytes over all its devices. Raises `BadInput` if they do not fit."""
        agent, env, key = select((self.agents, self.envs, self.keys), 0)
        like, memories = abstract_env(env), separate_memories(self.sharding.parts_of_a_run)
        state = initial_state.eval_shape(agent, like, key)
        return footprint(agent, like, state, self.runs, memories)

    def init(self, index: int = 0, stage: Stage | None = None, previous: Any = None) -> TrainState:
        """Returns each run's state at the start of a stage, given the previous stage's result."""

        def one(agent: Agent, env: Env, key: Any, previous: TrainState | None) -> TrainState:
            fresh = initial_state(agent, env, stage_key(key, index))
            return fresh if stage is None else handed_over(stage, previous, fresh)

        with self._timed():
            program = jax.jit(over_runs(one, self.runs), compiler_options=one_off_options())
            return _fetched(program(self.agents, self.envs, self.keys, previous))

    def evaluate(
        self, state: TrainState, chosen: np.ndarray, episodes: int, greedy: bool, limit: int
    ) -> dict[str, np.ndarray]:
        """Evaluates the `chosen` runs, and returns metrics of shape [chosen runs, episodes].

        The episodes are new ones, determined by each run's seed and state.
        """
        program, arguments = self.evaluator(state, chosen, episodes, limit)
        return select(_fetched(program()(greedy, *arguments)), slice(np.count_nonzero(chosen)))

    def evaluator(
        self, state: TrainState, chosen: np.ndarray, episodes: int, limit: int
    ) -> tuple[Callable[[], Any], Any]:
        """Starts compiling the program of `evaluate` on another thread.

        Returns a function that waits for the program, and the program's arguments after `greedy`.
        """

        def one(greedy: Any, agent: Agent, env: Env, key: Any, state: TrainState) -> Any:
            key = jax.random.fold_in(key, state.updates)
            return evaluate(agent, state, env, key, episodes, greedy=greedy, max_length=limit)

        def each(greedy: Any, *arguments: Any) -> dict[str, jax.Array]:
            return over_runs(functools.partial(one, greedy), size)(*arguments)

        # The number of runs is padded to a power of 4, so that only a few programs are ever
        # compiled.
        runs = np.flatnonzero(chosen)
        size = min(4 ** math.ceil(math.log2(len(runs)) / 2), self.runs)
        everything = self.agents, self.envs, self.keys, state.with_per_env(None)
        arguments = select(everything, np.resize(runs, size))
        if self.on_host:
            return lambda: each, arguments
        if (kind := (size, episodes, limit)) not in self._evaluators:
            lowered = jax.jit(each).lower(False, *arguments)
            options = compiler_options()
            self._evaluators[kind] = in_background(functools.partial(lowered.compile, options))
        return self._evaluators[kind], arguments

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - began


def in_background(work: Callable[[], Any]) -> Callable[[], Any]:
    """Starts `work` on another thread, and returns a function that waits for its result."""
    thread = ThreadPoolExecutor(1)
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future.result


def _fetched(results: Any) -> Any:
    """Waits for the results, and copies them to NumPy arrays.

    If an array could not be allocated, waiting raises an error, whereas fetching it at once would
    hang. A view would not do, since JAX would share its memory when it is placed on a device again,
    and would free that memory late.
    """
    return jax.tree.map(np.array, jax.block_until_ready(results))
