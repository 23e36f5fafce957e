"""The compiled program that trains several runs on several devices.

One call of the program runs many iterations, and is called a chunk.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.callbacks import run_raising_host_errors
from jaxrl.training.abstract import abstract_env
from jaxrl.training.chunk import Budget, Totals, metric_names, run_chunk
from jaxrl.training.ensemble import Ensemble, in_background
from jaxrl.training.keys import pack
from jaxrl.training.loop import advance, collect
from jaxrl.training.stacking import over_runs, select
from jaxrl.training.trainer import initial_state, stage_key
from jaxrl.tuning.choice import using
from jaxrl.tuning.compiler import compiler_options
from jaxrl.tuning.memory import device_memory, shares_the_hosts_memory, size_in_bytes
from jaxrl.types import Actors, Agent, Counter, Env, TrainState, Trajectory

Span = tuple[int, int, int]  # the first iteration, the end (exclusive) and the run's total
_ROOMY = 1 / 8  # a state below this fraction of a device's memory can be held three times


class Program(Ensemble):
    """Trains an ensemble of runs.

    A state is either in its saved form on the host, or `placed`, which means on the devices.
    """

    compiled: Any = None
    _compiling: Callable[[], Any] | None = None
    _window: Trajectory | None = None  # the rollout kept from the latest chunk, if any

    @functools.cached_property
    def donates(self) -> bool:
        """Whether a chunk overwrites its input state, because there is no room for earlier states.

        Earlier states are then kept on the host. On a CPU that would save no memory.
        """
        size, room = size_in_bytes(self.template) * self.runs, device_memory() * self.devices
        return size > _ROOMY * room and not shares_the_hosts_memory()

    @functools.cached_property
    def budget(self) -> Budget:
        """The steps that the schedules span, which may be set between chunks.

        By default, progress is the fraction of a span's total iterations.
        """
        return Budget.of([0] * self.runs)

    @functools.cached_property
    def metric_names(self) -> list[str]:
        """The names of the metrics.

        They come from tracing the update exactly as the chunk does, so that the chunk can reuse the
        trace.
        """
        names, (agent, env, key) = [], select((self.agents, self.envs, self.keys), 0)
        env = abstract_env(env)
        whole = initial_state.eval_shape(agent, env, key)

        def on_device(_: Any) -> None:
            settings = jax.tree.map(jnp.zeros_like, (agent, env))
            state, axis_name = self.sharding.blank_share(whole), self.sharding.axis_name
            with using(self.tuning):
                metrics = advance.eval_shape(*settings, state, np.float32(0), axis_name)[1]
            names.extend(metric_names(metrics))

        jax.eval_shape(self.sharding.mapped(on_device), self.sharding.repeated(np.zeros(1)))
        return names

    def place(self, state: TrainState) -> TrainState:
        """Distributes a state over this process's devices."""
        placed = self.sharding.put(state)
        if not self.on_host:
            return placed
        return placed.replace(
            actors=select(self._actors(state), (None,) * self.sharding.leading_axes)
        )

    def fetch(self, placed: TrainState) -> TrainState:
        """Reverses `place`. The episodes of an environment outside JAX cannot be copied out."""
        return self.sharding.gather(placed.replace(actors=None) if self.on_host else placed)

    def env_steps(self, placed: TrainState) -> np.ndarray:
        """Returns each run's step count, without fetching the rest of the state."""
        counters = map(Counter, *self.sharding.gather(placed.env_steps))
        return np.array([int(counter) for counter in counters], np.int64)

    def held(self, placed: TrainState) -> TrainState:
        """Returns the state in a form that the next chunk cannot overwrite.

        It is moved to the host only if the devices lack room.
        """
        return jax.tree.map(np.array, placed) if self.donates else placed

    def chunk(self) -> Any:
        """Returns the function that `run` compiles. It takes a placed state, then `arguments`."""
        axis_name, each = self.sharding.axis_name, self.sharding.runs_on_a_device

        def on_device(state: TrainState, agent: Agent, env: Env, *others: Any) -> Any:
            totals, budget, span = others
            chunk = functools.partial(run_chunk, span=span, axis_name=axis_name)
            with using(self.tuning):
                return over_runs(lambda *one: chunk(*one), each)(agent, env, state, totals, budget)

        return self.sharding.mapped(on_device, (0,) if self.donates else ())

    def arguments(self, totals: Totals, span: Span) -> tuple[Any, ...]:
        spans = self.sharding.repeated(np.array(span, np.int32))
        return *self._settings, *self.sharding.scatter((totals, self.budget)), spans

    def start_compiling(self) -> None:
        """Compiles the chunk on another thread, while this one prepares the state."""
        possible = not self.on_host and jax.process_count() == 1
        if not possible or self.donates or self._compiling:
            return
        with self._timed():
            blank = jax.tree.map(lambda x: np.zeros((self.runs, *x.shape), x.dtype), self.template)
            totals = Totals.empty(self.runs, len(self.metric_names))
            self._compiling = in_background(self._lowered(self.place(blank), totals))

    def compile(self, placed: TrainState, totals: Totals) -> None:
        """Compiles the chunk, unless it is compiled already."""
        if self.compiled is not None:
            return
        with self._timed():
            if jax.process_count() > 1:
                # A pmap that is compiled ahead of time would ask for the arrays of all processes.
                # It is therefore compiled by a call that runs no iterations.
                program, arguments = self.chunk(), self.arguments(totals, (0, 0, 1))
                jax.block_until_ready(program(self.held(placed), *arguments))
                self.compiled = program
            elif self._compiling:
                self.compiled = self._compiling()
            else:
                self.compiled = self._lowered(placed, totals)()

    def run(self, placed: TrainState, totals: Totals, span: Span) -> tuple[TrainState, Totals]:
        """Runs a span of iterations. This may overwrite `placed`; use `held` to keep a copy."""
        self.compile(placed, totals)
        arguments = self.arguments(totals, span)
        placed, totals, self._window = run_raising_host_errors(self.compiled, placed, *arguments)
        return placed, self.sharding.gather(totals)

    def last_good(
        self, before: TrainState, after: TrainState, totals: Totals, span: Span
    ) -> tuple[TrainState, Totals]:
        """Returns the result of `run` up to a non-finite value that arose at the end of `span`.

        `before` and `totals` are the chunk's inputs, and `after` is its resulting state.
        """
        if self.on_host:  # the chunk has already stopped at that point
            return after.with_per_env(before.agent.per_env), totals
        return self.run(before, totals, span)

    def window(self, run: int, state: TrainState, progress: float) -> Trajectory:
        """Returns the rollout that one run collects from `state`, its last good state."""
        if self.on_host:
            return self.sharding.first_share(self._window)
        agent, env = select((self.agents, self.envs), run)
        return jax.device_get(pack(jax.jit(collect)(agent, env, state, np.float32(progress))[1]))

    def close(self) -> None:
        """Frees the environments and the compiled chunk, once training is over."""
        self.compiled = self._compiling = None
        if self.on_host:
            self.collector.close()

    def _actors(self, state: TrainState) -> Actors:
        """Returns the actors of an environment outside JAX. The first call opens its pool."""
        agent, key, updates = select((self.agents, self.keys, state.updates), 0)
        return self.collector.start(agent, stage_key(key, int(updates)), self.devices)

    def _lowered(self, placed: TrainState, totals: Totals) -> Callable[[], Any]:
        """Traces the chunk, and returns a function that compiles it."""
        with using(self.tuning):
            lowered = self.chunk().lower(placed, *self.arguments(totals, (0, 0, 1)))
            return functools.partial(lowered.compile, compiler_options())

    @functools.cached_property
    def _settings(self) -> tuple[Agent, Env]:
        return self.sharding.scatter((self.agents, self.envs))
