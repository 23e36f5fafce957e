"""Several runs, on several devices, as one compiled program."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.callbacks import surfaced
from jaxrl.training.checks import check_fits, footprint, traceable
from jaxrl.training.chunk import Totals, metric_names, run_chunk
from jaxrl.training.evaluation import evaluate
from jaxrl.training.keys import pack
from jaxrl.training.loop import advance, collect
from jaxrl.training.sharding import Sharding
from jaxrl.training.trainer import handed_over, initial_state, stage_key, start_actors, step_size
from jaxrl.tuning.choice import Tuning, current, for_program, using
from jaxrl.tuning.compiler import compiler_options, hasty_options
from jaxrl.tuning.memory import device_memory, separate_memories, size_in_bytes
from jaxrl.types import Actors, Agent, Env, PyTree, Stage, TrainState, Trajectory

Span = tuple[int, int, int]  # from one iteration up to another, of a total
_ROOMY = 1 / 8  # of a device's memory: a state this small can be there three times over


def select(tree: PyTree, index: Any) -> PyTree:
    """Indexes the leading axis of every array."""
    return jax.tree.map(lambda x: x[index], tree)


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Joins trees of equal structure along a new leading axis, on the host."""

    def join(*leaves: Any) -> np.ndarray:
        array = np.stack(leaves)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(join, *trees)


class Program:
    """Runs that differ only in their seeds and float settings."""

    def __init__(
        self,
        agents: Sequence[Agent],
        envs: Sequence[Env],
        seeds: Sequence[int],
        devices: int | None,
    ) -> None:
        self.runs, self.on_host = len(seeds), envs[0].on_host
        self.sharding = Sharding(self.runs, devices, self.on_host)
        self.devices = self.sharding.devices
        self.agents = jax.tree.map(lambda x: x.astype(np.float32), stack(agents))
        self.envs = stack(envs)
        # The data of jax.random.PRNGKey(seed), so that a seed means the same here and in Python.
        self.keys = np.array([[0, seed] for seed in seeds], np.uint32)
        self.compile_seconds = 0.0
        self._given_tuning = current()
        self.compiled: Any = None
        self._compiling: Future[Any] | None = None
        self._actors: Actors | None = None  # a host environment's, which cannot be fetched
        self._window: Trajectory | None = None
        self._evaluators: dict[tuple[int, bool], Callable[..., Any]] = {}

    @functools.cached_property
    def template(self) -> TrainState:
        """The shapes of one run's state."""
        return initial_state.eval_shape(*select((self.agents, self.envs, self.keys), 0))

    @functools.cached_property
    def donates(self) -> bool:
        """Whether a chunk overwrites its state, for want of room to keep earlier ones."""
        room = device_memory() * separate_memories(self.devices)
        return size_in_bytes(self.template) * self.runs > _ROOMY * room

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
        needed = self._on_one_device(footprint, traceable(env))
        parts = self.sharding.parts_of_a_run
        check_fits(needed * parts // separate_memories(parts), agent, env)
        return needed

    def init(self, index: int = 0, stage: Stage | None = None, previous: Any = None) -> TrainState:
        """Each run's state at the start of a stage, given its state at the end of the last."""

        def one(agent: Agent, env: Env, key: Any, previous: TrainState | None) -> TrainState:
            fresh = initial_state(agent, env, stage_key(key, index))
            return fresh if stage is None else handed_over(stage, previous, fresh)

        with self._timed():
            program = jax.jit(_over_runs(one, self.runs), compiler_options=hasty_options())
            return jax.device_get(program(self.agents, self.envs, self.keys, previous))

    def metric_names(self, state: TrainState) -> list[str]:
        def names(agent: Agent, env: Env, one: TrainState, axis_name: str | None) -> list[str]:
            if self.on_host:
                one = one.replace(actors=self._host_actors(state))
            return metric_names(advance.eval_shape(agent, env, one, np.float32(0), axis_name)[1])

        if self.on_host:
            self._host_actors(state)  # a pool cannot start while tracing
        return self._on_one_device(names, select(self.envs, 0))

    def place(self, state: TrainState) -> TrainState:
        """Lays a state out over this process's devices."""
        placed = self.sharding.scatter(state)
        if self.on_host:
            leading = (None,) * (1 + (self.devices > 1))
            placed = placed.replace(actors=select(self._host_actors(state), leading))
        return placed

    def fetch(self, placed: TrainState) -> TrainState:
        """The reverse of `place`. A host environment's actors are left out."""
        state = placed.replace(actors=None) if self.on_host else placed
        return self.sharding.gather(state)

    def env_steps(self, placed: TrainState) -> np.ndarray:
        """Each run's count, without fetching the rest."""
        high, low = self.sharding.gather(placed.env_steps)
        return high.astype(np.int64) * 2**30 + low

    def held(self, placed: TrainState) -> TrainState:
        """The same state, safe from the next chunk. It leaves the devices only for lack of room."""
        return jax.tree.map(np.array, placed) if self.donates else placed

    def chunk(self) -> Any:
        """The function that `run` compiles. It takes a placed state and then `arguments`."""
        axis_name, each = self.sharding.axis_name, self.sharding.runs_on_a_device

        def on_device(state: TrainState, agent: Agent, env: Env, totals: Totals, span: Any) -> Any:
            chunk = functools.partial(run_chunk, span=span, axis_name=axis_name)
            with using(self.tuning):
                return _over_runs(lambda *one: chunk(*one), each)(agent, env, state, totals)

        return self.sharding.mapped(on_device, (0,) if self.donates else ())

    def arguments(self, totals: Totals, span: Span) -> tuple[Any, ...]:
        spans = self.sharding.repeated(np.array(span, np.int32))
        return *self._settings, self.sharding.scatter(totals), spans

    def start_compiling(self) -> None:
        """Compiles the chunk on another thread, while this one prepares the state."""
        if self.on_host or jax.process_count() > 1 or self.donates or self._compiling:
            return
        with self._timed():
            blank = jax.tree.map(lambda x: np.zeros((self.runs, *x.shape), x.dtype), self.template)
            totals = Totals.empty(self.runs, len(self.metric_names(blank)))
            compiler = ThreadPoolExecutor(1)
            self._compiling = compiler.submit(self._lowered(self.place(blank), totals))
            compiler.shutdown(wait=False)

    def compile(self, placed: TrainState, totals: Totals) -> None:
        """Compiles the chunk, if that is still to do."""
        if self.compiled is not None:
            return
        with self._timed():
            if jax.process_count() > 1:
                # Compiled ahead of time, a pmap would ask for the arrays of all processes. So it
                # is compiled by a call that runs no iteration.
                program, arguments = self.chunk(), self.arguments(totals, (0, 0, 1))
                jax.block_until_ready(program(jax.tree.map(np.array, placed), *arguments))
                self.compiled = program
            elif self._compiling:
                self.compiled = self._compiling.result()
            else:
                self.compiled = self._lowered(placed, totals)()

    def run(self, placed: TrainState, totals: Totals, span: Span) -> tuple[TrainState, Totals]:
        """Runs a span of iterations. It may use up `placed`: see `held`."""
        self.compile(placed, totals)
        arguments = self.arguments(totals, span)
        placed, totals, self._window = surfaced(self.compiled, placed, *arguments)
        return placed, self.sharding.gather(totals)

    def window(self, run: int, state: TrainState, progress: float) -> Trajectory:
        """The batch that one run collects from its `state`; on the host, the latest batch."""
        if self.on_host:
            leading = (0,) * (1 + (self.devices > 1))
            return jax.tree.map(lambda x: np.asarray(x.addressable_data(0))[leading], self._window)
        agent, env = select((self.agents, self.envs), run)
        return jax.device_get(pack(jax.jit(collect)(agent, env, state, np.float32(progress))[1]))

    def evaluator(self, state: TrainState, episodes: int, greedy: bool) -> Callable[[], Any]:
        """Compiles an evaluation, unless it has been, and gives the call that plays it."""

        def one(agent: Agent, env: Env, key: Any, state: TrainState) -> dict[str, jax.Array]:
            key = jax.random.fold_in(key, state.updates)
            return evaluate(agent, state, env, key, episodes, greedy=greedy)

        state = state.replace(agent=state.agent.replace(per_env=None))
        arguments = self.agents, self.envs, self.keys, state
        if (episodes, greedy) not in self._evaluators:
            program = _over_runs(one, self.runs)
            if not self.on_host:
                program = jax.jit(program).lower(*arguments).compile(compiler_options())
            self._evaluators[episodes, greedy] = program
        return functools.partial(self._evaluators[episodes, greedy], *arguments)

    def evaluate(self, state: TrainState, episodes: int, greedy: bool) -> dict[str, np.ndarray]:
        """[runs, episodes] figures of fresh episodes, which depend only on seed and state."""
        return jax.device_get(self.evaluator(state, episodes, greedy)())

    def close(self) -> None:
        """Frees a host environment's pool, once training on it is over."""
        for node in jax.tree.leaves(self._actors, is_leaf=lambda node: hasattr(node, "close")):
            if hasattr(node, "close"):
                self.compiled = self._actors = None
                node.close()

    def _lowered(self, placed: TrainState, totals: Totals) -> Callable[[], Any]:
        """Traces the chunk, and gives the call that compiles it."""
        with using(self.tuning):
            lowered = self.chunk().lower(placed, *self.arguments(totals, (0, 0, 1)))
            return functools.partial(lowered.compile, compiler_options())

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - began

    def _host_actors(self, state: TrainState) -> Actors:
        """This process's share of the environments, started once."""
        if self._actors is None:
            agent, env, key, updates = select((self.agents, self.envs, self.keys, state.updates), 0)
            count = agent.batch_shape(env.spec)[1] // self.devices
            indices = jax.process_index() * count + jnp.arange(count)
            self._actors = start_actors(agent, env, stage_key(key, int(updates)), indices)
        return self._actors

    @functools.cached_property
    def _settings(self) -> tuple[Agent, Env]:
        return self.sharding.scatter((self.agents, self.envs))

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


def _over_runs(function: Callable[..., Any], runs: int) -> Callable[..., Any]:
    """Maps over a leading axis. One run is not vmapped, so that its branches stay branches."""
    if runs > 1:
        return jax.vmap(function)
    return lambda *arguments: select(function(*select(arguments, 0)), None)
