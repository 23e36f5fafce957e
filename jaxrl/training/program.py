"""Several runs, on several devices, as one compiled program. Only this module calls `pmap`.

On the host every array is NumPy with a leading axis over runs, whatever the devices. That is the
form in which states are saved, so a checkpoint does not depend on how many devices wrote it.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.callbacks import surfaced
from jaxrl.errors import BadInput
from jaxrl.training.checks import check_fits, footprint
from jaxrl.training.chunk import Totals, metric_names, run_chunk
from jaxrl.training.compiler import compiler_options, hasty_options
from jaxrl.training.evaluation import evaluate
from jaxrl.training.keys import pack
from jaxrl.training.loop import advance, collect
from jaxrl.training.trainer import handed_over, initial_state, stage_key, start_actors
from jaxrl.types import Actors, Agent, Env, PyTree, Stage, TrainState, Trajectory

AXIS = "devices"


def choose_devices(wanted: int | None, runs: int, on_host: bool) -> tuple[int, bool]:
    """How many devices to use, and whether they split each run's environments or the runs."""
    existing, processes = jax.device_count(), jax.process_count()
    if wanted is None:
        spread_over_cores = jax.default_backend() == "cpu" and not on_host
        wanted = min(existing, runs) if spread_over_cores else 1
        if processes > 1:
            wanted = processes if on_host else existing
    if wanted > existing:
        simulate = f" To simulate them on a CPU, set JAX_NUM_CPU_DEVICES={wanted}."
        advice = simulate if jax.default_backend() == "cpu" else ""
        raise BadInput(f"devices is {wanted}, but there are only {existing}. Use fewer.{advice}")
    if on_host and wanted != processes:
        raise BadInput(
            f"A host environment takes one device per process, but devices is {wanted}. "
            "Scale it with more processes."
        )
    if wanted % processes:
        raise BadInput(f"{wanted} devices do not divide among {processes} processes.")
    return wanted, wanted > 1 and (on_host or runs < wanted)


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
        self.devices, self.splits_envs = choose_devices(devices, self.runs, self.on_host)
        self.agents = jax.tree.map(lambda x: x.astype(np.float32), stack(agents))
        self.envs = stack(envs)
        # The data of jax.random.PRNGKey(seed), so that a seed means the same here and in Python.
        self.keys = np.array([[0, seed] for seed in seeds], np.uint32)
        self.compile_seconds = 0.0
        self.compiled: Any = None
        self._actors: Actors | None = None  # a host environment's, which cannot be fetched
        self._window: Trajectory | None = None
        self._evaluators: dict[tuple[int, bool], Callable[..., Any]] = {}

    @functools.cached_property
    def template(self) -> TrainState:
        """The shapes of one run's state."""
        return initial_state.eval_shape(*select((self.agents, self.envs, self.keys), 0))

    def footprint(self) -> int:
        """One run's bytes on one device, estimated. Raises `BadInput` if they do not fit."""
        if self.on_host:
            return 0
        agent, env = select((self.agents, self.envs), 0)
        needed = footprint(agent, env, self.template) // (self.devices if self.splits_envs else 1)
        check_fits(needed, agent, env)
        return needed

    def init(self, index: int = 0, stage: Stage | None = None, previous: Any = None) -> TrainState:
        """Each run's state at the start of a stage, given its state at the end of the last."""

        def one(agent: Agent, env: Env, key: Any, previous: TrainState | None) -> TrainState:
            fresh = initial_state(agent, env, stage_key(key, index))
            return fresh if stage is None else handed_over(stage, previous, fresh)

        began = time.perf_counter()
        program = jax.jit(_over_runs(one, self.runs), compiler_options=hasty_options())
        state = jax.device_get(program(self.agents, self.envs, self.keys, previous))
        self.compile_seconds += time.perf_counter() - began
        return state

    def metric_names(self, state: TrainState) -> list[str]:
        agent, env, one = select((self.agents, self.envs, state), 0)
        if self.on_host:
            one = one.replace(actors=self._host_actors(state))
        return metric_names(advance.eval_shape(agent, env, one, np.float32(0), None)[1])

    def place(self, state: TrainState) -> TrainState:
        """Lays a state out over this process's devices."""
        placed = self._scatter(state, _per_env(state))
        if self.on_host:
            leading = (None,) * (1 + (self.devices > 1))
            placed = placed.replace(actors=select(self._host_actors(state), leading))
        return placed

    def fetch(self, placed: TrainState) -> TrainState:
        """The reverse of `place`. A host environment's actors are left out."""
        state = placed.replace(actors=None) if self.on_host else placed
        return self._gather(state, _per_env(state))

    def compile(self, placed: TrainState, totals: Totals) -> None:
        """Compiles the chunk, if that is still to do."""
        if self.compiled is not None:
            return
        began = time.perf_counter()
        axis_name = AXIS if self.splits_envs else None
        each = self.runs if self.splits_envs else -(-self.runs // self.devices)

        def on_device(state: TrainState, agent: Agent, env: Env, totals: Totals, span: Any) -> Any:
            chunk = functools.partial(run_chunk, span=span, axis_name=axis_name)
            return _over_runs(lambda *one: chunk(*one), each)(agent, env, state, totals)

        program: Any = jax.jit(on_device, donate_argnums=0)
        if self.devices > 1:
            program = jax.pmap(on_device, AXIS, donate_argnums=0, devices=self._device_list())
        arguments = self._arguments(totals, (0, 0, 1))
        if jax.process_count() > 1:
            # Compiled ahead of time, a pmap would ask for the arrays of all processes. So it
            # is compiled by a call that runs no iteration.
            jax.block_until_ready(program(jax.tree.map(np.array, placed), *arguments))
            self.compiled = program
        else:
            options = compiler_options(self.devices)
            self.compiled = program.lower(placed, *arguments).compile(options)
        self.compile_seconds += time.perf_counter() - began

    def run(
        self, placed: TrainState, totals: Totals, span: tuple[int, int, int]
    ) -> tuple[TrainState, Totals]:
        """Runs iterations span[0] to span[1] of span[2]. It uses up `placed`."""
        self.compile(placed, totals)
        arguments = self._arguments(totals, span)
        placed, totals, self._window = surfaced(self.compiled, placed, *arguments)
        return placed, self._gather(totals)

    def window(self, run: int, state: TrainState, progress: float) -> Trajectory:
        """The batch that one run collects from its `state`; on the host, the latest batch."""
        if self.on_host:
            leading = (0,) * (1 + (self.devices > 1))
            return jax.tree.map(lambda x: np.asarray(x.addressable_data(0))[leading], self._window)
        agent, env = select((self.agents, self.envs), run)
        return jax.device_get(pack(jax.jit(collect)(agent, env, state, np.float32(progress))[1]))

    def evaluate(self, state: TrainState, episodes: int, greedy: bool) -> dict[str, np.ndarray]:
        """[runs, episodes] figures of fresh episodes, which depend only on seed and state."""

        def one(agent: Agent, env: Env, key: Any, state: TrainState) -> dict[str, jax.Array]:
            key = jax.random.fold_in(key, state.updates)
            return evaluate(agent, state, env, key, episodes, greedy=greedy)

        if (episodes, greedy) not in self._evaluators:
            program = _over_runs(one, self.runs)
            self._evaluators[episodes, greedy] = program if self.on_host else jax.jit(program)
        arguments = self.agents, self.envs, self.keys, state
        return jax.device_get(self._evaluators[episodes, greedy](*arguments))

    def close(self) -> None:
        """Frees a host environment's pool, once training on it is over."""
        for node in jax.tree.leaves(self._actors, is_leaf=lambda node: hasattr(node, "close")):
            if hasattr(node, "close"):
                self.compiled = self._actors = None
                node.close()

    def _host_actors(self, state: TrainState) -> Actors:
        """This process's share of the environments, started once."""
        if self._actors is None:
            agent, env, key, updates = select((self.agents, self.envs, self.keys, state.updates), 0)
            count = agent.batch_shape(env.spec)[1] // self.devices
            indices = jax.process_index() * count + jnp.arange(count)
            self._actors = start_actors(agent, env, stage_key(key, int(updates)), indices)
        return self._actors

    def _device_list(self) -> list[Any]:
        each = self.devices // jax.process_count()
        return [d for p in range(jax.process_count()) for d in jax.local_devices(p)[:each]]

    def _arguments(self, totals: Totals, span: tuple[int, int, int]) -> tuple[Any, ...]:
        spans = np.array(span, np.int32)
        if self.devices > 1:
            spans = np.tile(spans, (self.devices // jax.process_count(), 1))
        return *self._scatter((self.agents, self.envs, totals)), spans

    def _scatter(self, tree: PyTree, per_env: PyTree = None) -> PyTree:
        """[runs, ...] -> [local devices, runs on each, ...]; with one device, as it is."""
        if self.devices == 1:
            return jax.tree.map(np.array, tree)
        count, local = self.devices, self.devices // jax.process_count()

        def scatter(x: np.ndarray, is_per_env: bool) -> np.ndarray:
            if not self.splits_envs:
                # Devices need equal shares, so the first runs are repeated to fill the last one.
                x = x[np.resize(np.arange(self.runs), (count, -(-self.runs // count)))]
            else:
                x = np.stack(np.split(x, count, axis=1) if is_per_env else [x] * count)
            return x[jax.process_index() * local :][:local]

        return jax.tree.map(scatter, tree, _flags(tree, False) if per_env is None else per_env)

    def _gather(self, tree: PyTree, per_env: PyTree = None) -> PyTree:
        if jax.process_count() > 1:
            tree = multihost_utils.process_allgather(tree, tiled=True)

        def gather(array: Any, is_per_env: bool) -> np.ndarray:
            x = np.array(array)  # a copy, because a view would keep the buffer from being donated
            if self.devices == 1:
                return x
            if not self.splits_envs:
                return np.concatenate(x)[: self.runs]
            return np.concatenate(x, axis=1) if is_per_env else x[0]

        return jax.tree.map(gather, tree, _flags(tree, False) if per_env is None else per_env)


def _over_runs(function: Callable[..., Any], runs: int) -> Callable[..., Any]:
    """Maps over a leading axis. One run is not vmapped, so that its branches stay branches."""
    if runs > 1:
        return jax.vmap(function)
    return lambda *arguments: select(function(*select(arguments, 0)), None)


def _flags(tree: PyTree, value: bool) -> PyTree:
    return jax.tree.map(lambda _: value, tree)


def _per_env(state: TrainState) -> TrainState:
    """Which arrays of a state have an axis over environments."""
    flags = _flags(state, False)
    agent = flags.agent.replace(per_env=_flags(state.agent.per_env, True))
    return flags.replace(agent=agent, actors=_flags(state.actors, True))
