"""Runs that can share a program: their shapes and sizes, their first state, their evaluation."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.training.checks import check_fits, footprint
from jaxrl.training.collectors import collector_for
from jaxrl.training.evaluation import evaluate
from jaxrl.training.sharding import Sharding
from jaxrl.training.stacking import over_runs, select, stack
from jaxrl.training.trainer import handed_over, initial_state, stage_key, step_size
from jaxrl.tuning.choice import Tuning, current, for_program, using
from jaxrl.tuning.compiler import hasty_options
from jaxrl.tuning.memory import separate_memories, size_in_bytes
from jaxrl.types import Agent, Env, Stage, TrainState


class Ensemble:
    """Runs that differ only in their seeds and float settings."""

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
        self.collector = collector_for(select(self.envs, 0))
        self.sharding = Sharding(self.runs, *self.collector.choose_devices(devices, self.runs))
        self.devices = self.sharding.devices
        self.compile_seconds = 0.0
        self._given_tuning = current()
        self._evaluators: dict[tuple[int, int, bool, int], Callable[..., Any]] = {}

    @functools.cached_property
    def template(self) -> TrainState:
        """The shapes of one run's state."""
        return initial_state.eval_shape(*select((self.agents, self.envs, self.keys), 0))

    @functools.cached_property
    def tuning(self) -> Tuning:
        """The tricks that were in force when this was made, suited to its size."""
        agent, env = select((self.agents, self.envs), 0)
        rows, work = self.runs * math.prod(agent.batch_shape(env.spec)), 0
        # Taking runs in turn would copy a replay at every update.
        if (
            self.sharding.runs_on_a_device > 1
            and size_in_bytes(self.template.agent.per_env) < 2**20
        ):
            work = math.prod(step_size(agent, env))
        with using(self._given_tuning):
            return for_program(rows, self.devices, work)

    def footprint(self) -> int:
        """One run's bytes on one device, estimated. Raises `BadInput` if they do not fit."""
        agent, env = select((self.agents, self.envs), 0)
        needed = self._on_one_device(footprint, self.collector.likeness())
        parts = self.sharding.parts_of_a_run
        check_fits(needed * parts // separate_memories(parts), agent, env, self.template)
        return needed

    def init(self, index: int = 0, stage: Stage | None = None, previous: Any = None) -> TrainState:
        """Each run's state at the start of a stage, given its state at the end of the last."""

        def one(agent: Agent, env: Env, key: Any, previous: TrainState | None) -> TrainState:
            fresh = initial_state(agent, env, stage_key(key, index))
            return fresh if stage is None else handed_over(stage, previous, fresh)

        with self._timed():
            program = jax.jit(over_runs(one, self.runs), compiler_options=hasty_options())
            return _fetched(program(self.agents, self.envs, self.keys, previous))

    def evaluate(
        self, state: TrainState, chosen: np.ndarray, episodes: int, greedy: bool, limit: int
    ) -> dict[str, np.ndarray]:
        """[chosen runs, episodes] figures of fresh episodes, which depend on seed and state."""

        def one(agent: Agent, env: Env, key: Any, state: TrainState) -> dict[str, jax.Array]:
            key = jax.random.fold_in(key, state.updates)
            return evaluate(agent, state, env, key, episodes, greedy=greedy, max_length=limit)

        # Filled up to a power of 4, any number of runs takes one of a few programs.
        runs = np.flatnonzero(chosen)
        size = min(4 ** math.ceil(math.log2(len(runs)) / 2), self.runs)
        everything = self.agents, self.envs, self.keys, state.with_per_env(None)
        arguments = select(everything, np.resize(runs, size))
        if (kind := (size, episodes, greedy, limit)) not in self._evaluators:
            self._evaluators[kind] = self.collector.precompiled(over_runs(one, size), *arguments)
        return select(_fetched(self._evaluators[kind](*arguments)), slice(len(runs)))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - began

    def _on_one_device(self, inspect: Callable[..., Any], env: Env) -> Any:
        """`inspect(agent, env, state, axis_name)` for one run's share of one device, abstractly.

        It sees what the chunk will see, so that the two share one trace of the update.
        """
        agent, key = select((self.agents, self.keys), 0)
        whole, found = initial_state.eval_shape(agent, env, key), []
        tuning, sharding = self.tuning, self.sharding

        def on_device(_: Any) -> None:
            settings = jax.tree.map(jnp.zeros_like, (agent, env))
            state = sharding.blank_share(whole)
            with using(tuning):
                found.append(inspect(*settings, state, sharding.axis_name))

        jax.eval_shape(sharding.mapped(on_device), sharding.repeated(np.zeros(1)))
        return found[0]


def _fetched(results: Any) -> Any:
    """Waiting raises if an array could not be allocated, where fetching it at once would hang.

    It copies, since JAX would share a view's memory when it is placed again, and free it late.
    """
    return jax.tree.map(np.array, jax.block_until_ready(results))
