"""Times the program that `jaxrl train` runs."""

import contextlib
import dataclasses
import math
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array

from jaxrl import spaces
from jaxrl.learning.fit import weights_of
from jaxrl.learning.wrapper import AgentWrapper
from jaxrl.runs.config.layers import Config, Run
from jaxrl.runs.config.plan import Placement, list_runs, place
from jaxrl.training.checks import check_fits
from jaxrl.training.chunk import Totals
from jaxrl.training.overlapped import program_for
from jaxrl.training.program import Program
from jaxrl.training.trainer import iterations_for, overlaps
from jaxrl.tuning.compiler import compiler_options
from jaxrl.tuning.kernels import count_kernels
from jaxrl.tuning.launches import count_launches
from jaxrl.tuning.memory import program_bytes, separate_memories
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, WithLogProb

_TRIAL_SECONDS = 1.0


class Acting(AgentWrapper):
    """A wrapper that acts as the agent does, but does not learn."""

    def init(self, spec: Spec, key: Array) -> AgentState:
        return self.outer(spec, self.agent.init(spec, key), None)

    def learn(self, state: AgentState, *_: Any) -> tuple[AgentState, Metrics]:  # type: ignore[override]
        return state, {}


class Stepping(Acting):
    """A wrapper that takes random actions, so that only the environment takes time."""

    def noise(self, spec: Spec, key: Array) -> PyTree:
        action = spaces.sample(spec.action, key)
        return action if spec.agents is None else jnp.stack([action] * spec.agents)

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        return noise, memory, WithLogProb((), jnp.float32(0))


class Stopwatch:
    """A compiled training program that can be timed repeatedly."""

    def __init__(self, runs: list[Run], devices: int | None, wrapper: Any = lambda x: x) -> None:
        began = time.perf_counter()
        self.program = _program(runs, devices, wrapper)
        self.program.start_compiling()
        start = self.program.init()
        names = self.program.metric_names
        self.totals = Totals.empty(len(runs), len(names))
        self.placed = self.program.place(start)
        self.program.compile(self.placed, self.totals)
        self.compile_seconds = time.perf_counter() - began

    def run(self, iterations: int) -> tuple[int, float]:
        """Continues training, and returns the environment steps and the seconds that it took."""
        before, began = self.program.env_steps(self.placed), time.perf_counter()
        span = (0, iterations, 2 * iterations)
        self.placed, _ = self.program.run(self.placed, self.totals, span)
        steps = self.program.env_steps(self.placed) - before
        return int(steps.sum()), time.perf_counter() - began

    def step(self, iteration: int, total: int) -> None:
        """Runs one iteration out of a run of `total` iterations."""
        span = (iteration, iteration + 1, total)
        self.placed, _ = self.program.run(self.placed, self.totals, span)

    def weights(self) -> np.ndarray:
        """Returns the parameters of all runs as one vector."""
        arrays = self.program.sharding.gather(weights_of(self.placed.agent.shared))
        return np.concatenate([np.ravel(x) for x in arrays], dtype=np.float64)

    def calibrate(self) -> int:
        """Returns the number of iterations that take about a second."""
        iterations = 1
        while (seconds := self.run(iterations)[1]) < _TRIAL_SECONDS / 5:
            iterations *= 4
        return max(1, round(iterations * _TRIAL_SECONDS / seconds))


def plan_trials(config: Config) -> Placement:
    """Returns the runs to time, which must fit in one program.

    With an environment outside JAX, seeds train one after another, so only the first is timed.
    """
    runs = list_runs(config)
    runs = runs[:1] if runs[0].env.on_host else runs
    placement = place(config, runs, steps=math.inf)
    program = _program(*placement)
    check_fits(program.footprint() * len(runs) // separate_memories(program.devices), *runs[0][3:])
    return placement


def count(runs: list[Run], device: Any) -> dict[str, Any]:
    """Counts what one update of these runs would launch on a device, which need not be present."""
    program = _program(runs, 1)
    program.donates = False  # as on a device with enough memory
    state = program.init()
    totals = Totals.empty(len(runs), len(program.metric_names))
    arguments = program.place(state), *program.arguments(totals, (0, 1, 1))
    counts = count_launches(program.chunk(), arguments, device, compiler_options())
    return _shape(runs, program) | dataclasses.asdict(counts)


def measure(
    runs: list[Run],
    devices: int | None,
    *,
    steps: int | None,
    repeats: int,
    split: bool,
    profile: str | None,
) -> dict[str, Any]:
    """Measures one batch shape. `steps` is the length of each run in one trial."""
    agent, env = runs[0].agent, runs[0].env
    whole = Stopwatch(runs, devices)
    whole.run(1)
    iterations = whole.calibrate() if steps is None else iterations_for(agent, env, steps)
    trials = [whole.run(iterations) for _ in range(repeats)]
    speeds = [valid / seconds for valid, seconds in trials]
    compiled, device = whole.program.compiled, jax.local_devices()[0].memory_stats()
    figures = _shape(runs, whole.program) | {
        "iterations": iterations,
        "steps_per_second": statistics.median(speeds),
        "steps_per_second_min": min(speeds),
        "steps_per_second_max": max(speeds),
        "compile_seconds": whole.compile_seconds,
        "program_bytes": program_bytes(compiled),
        "peak_memory_bytes": device["peak_bytes_in_use"] if device else _peak_resident_bytes(),
        "kernels": count_kernels(compiled.as_text()),
    }
    if profile is not None:
        with jax.profiler.trace(profile):
            whole.run(max(1, iterations // 20))
    if split and not overlaps(agent, env):
        total = statistics.median(seconds for _, seconds in trials)
        parts = [Stopwatch(runs, devices, wrapper) for wrapper in (Stepping, Acting)]
        times = [statistics.median(part.run(iterations)[1] for _ in range(3)) for part in parts]
        stepping, acting = (min(seconds / total, 1) for seconds in (times[0], max(times)))
        figures["split"] = {
            "environment": stepping,
            "acting": acting - stepping,
            "learning": 1 - acting,
        }
    return figures


def _program(runs: list[Run], devices: int | None, wrapper: Any = lambda x: x) -> Program:
    agents, envs = [wrapper(run.agent) for run in runs], [run.env for run in runs]
    return program_for(agents, envs, [run.seed for run in runs], devices)


def _shape(runs: list[Run], program: Program) -> dict[str, Any]:
    length, count = runs[0].agent.batch_shape(runs[0].env.spec)
    return {
        "num_envs": count,
        "rollout_length": length,
        "seeds": len(runs),
        "devices": program.devices,
    }


def _peak_resident_bytes() -> int:
    """Returns the most memory that this process has held so far."""
    with contextlib.suppress(AttributeError):
        return psutil.Process().memory_info().peak_wset  # type: ignore[attr-defined]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
