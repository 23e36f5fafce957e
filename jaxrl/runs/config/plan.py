"""Expands a configuration into runs, and divides them into groups that train in one program."""

import json
from typing import Any, NamedTuple

import jax

from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import Config, Run
from jaxrl.runs.config.machine import devices_for
from jaxrl.runs.config.seeding import seeded
from jaxrl.runs.config.sweeps import combinations
from jaxrl.training.checks import check
from jaxrl.training.evaluation import check_playable
from jaxrl.training.overlapped import program_for
from jaxrl.training.program import Program
from jaxrl.training.trainer import iterations_for
from jaxrl.tuning.devices import choose_devices
from jaxrl.tuning.memory import device_memory, separate_memories
from jaxrl.types import AgentState, Env, Stage

MAX_RUNS = 100_000


class Placement(NamedTuple):
    """A group of runs, and the number of devices that they train on."""

    runs: list[Run]
    devices: int

    @property
    def numbers(self) -> list[int]:
        return [run.number for run in self.runs]


def list_runs(config: Config) -> list[Run]:
    """Returns one run for each combination of swept values and each seed."""
    settings = config.run
    if (count := config.run_count) > MAX_RUNS:
        raise BadInput(f"{count} runs are over the limit of {MAX_RUNS}. Sweep fewer values.")
    runs: list[Run] = []
    envs: dict[str, Env] = {}  # equal environments must be one object to share a program
    for overrides in combinations(config.sweep, settings.zip_sweep):
        options = json.dumps(config.env_arguments(overrides), default=repr)
        if options not in envs:
            envs[options] = seeded_env(config, overrides, settings.seed)
        agent = config.make_agent(overrides)
        for seed in range(settings.seed, settings.seed + settings.seeds):
            runs.append(Run(len(runs), seed, overrides, agent, envs[options]))
    return runs


def seeded_env(config: Config, overrides: dict[str, Any], seed: int) -> Env:
    """Makes the environment with NumPy's and Python's generators seeded.

    A factory that draws its task at random then makes the same task whenever the run is opened.
    """
    with seeded(seed):
        return config.make_env(overrides)


def stage_programs(runs: list[Run], steps: int, devices: int | None) -> list[tuple[Stage, Program]]:
    """Returns the training stages of one group, each with the program that trains it."""
    envs, seeds = [run.env for run in runs], [run.seed for run in runs]
    return [
        (stages[0], program_for([stage.agent for stage in stages], envs, seeds, devices))
        for stages in zip(*(run.agent.stages(steps) for run in runs), strict=True)
    ]


def make_groups(config: Config, runs: list[Run]) -> list[Placement]:
    """Checks the runs, and groups those that can share a program and fit in memory together."""
    settings = config.run
    alike: dict[Any, list[Run]] = {}
    for run in runs:
        if run.seed == settings.seed:
            check(run.agent, run.env)
        alike.setdefault(jax.tree.structure((run.agent, run.env)), []).append(run)
    groups = []
    for similar in alike.values():
        size = 1 if similar[0].env.on_host else settings.wave_size or len(similar)
        largest = place(config, similar[:size], evaluated=False)
        programs = stage_programs(largest.runs, settings.steps, largest.devices)
        needed = max(program.footprint() for _, program in programs)
        for _, program in programs:
            _ = program.metric_names  # a faulty update then fails before any file is written
        memories = separate_memories(programs[0][1].devices)
        size = min(size, max(1, device_memory() * memories // (2 * needed + 1)))
        groups += [similar[start : start + size] for start in range(0, len(similar), size)]
    return [place(config, group) for group in groups]


def place(
    config: Config, runs: list[Run], evaluated: bool = True, steps: float | None = None
) -> Placement:
    """Chooses the number of devices for a group. Raises `BadInput` unless every stage suits it.

    Args:
        evaluated: Whether to check also that the runs can be evaluated together.
        steps: The run length to plan for, instead of the one in the config.
    """
    settings, env, wanted = config.run, runs[0].env, devices_for(config, runs, steps)
    devices, splits_envs = choose_devices(wanted, len(runs), env.on_host)
    for stage in runs[0].agent.stages(settings.steps):
        check(stage.agent, env, devices if splits_envs else 1)
        iterations_for(stage.agent, env, stage.steps)
    if evaluated:
        episodes = settings.eval_episodes or env.eval_episodes
        check_playable(runs[0].agent, AgentState(env.spec, None), env, episodes * len(runs))
    return Placement(runs, wanted)
