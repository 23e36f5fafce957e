"""From a configuration to runs, and from runs to the waves that train together."""

import itertools
import json
import math
from typing import Any

import jax

from jaxrl.errors import BadInput
from jaxrl.runs.config import Config, Run
from jaxrl.runs.machine import devices_for
from jaxrl.training.checks import check
from jaxrl.training.evaluation import check_playable
from jaxrl.training.program import Program
from jaxrl.training.trainer import iterations_for
from jaxrl.tuning.devices import choose_devices
from jaxrl.tuning.memory import device_memory, separate_memories
from jaxrl.types import AgentState, Env, Stage

MAX_RUNS = 100_000


def list_runs(config: Config) -> list[Run]:
    """Every combination of the swept values, each with every seed."""
    settings = config.run
    if (count := settings.seeds * math.prod(map(len, config.sweep.values()))) > MAX_RUNS:
        raise BadInput(f"{count} runs are over the limit of {MAX_RUNS}. Sweep fewer values.")
    runs: list[Run] = []
    envs: dict[str, Env] = {}  # equal environments must be one object to share a program
    for values in itertools.product(*config.sweep.values()):
        overrides = dict(zip(config.sweep, values, strict=True))
        options = json.dumps(config.env_arguments(overrides), default=repr)
        if options not in envs:
            envs[options] = config.make_env(overrides)
        agent = config.make_agent(overrides)
        for seed in range(settings.seed, settings.seed + settings.seeds):
            runs.append(Run(len(runs), seed, overrides, agent, envs[options]))
    return runs


def stage_programs(runs: list[Run], steps: int, devices: int | None) -> list[tuple[Stage, Program]]:
    """The stages of one wave, each with the program that trains it."""
    envs, seeds = [run.env for run in runs], [run.seed for run in runs]
    return [
        (stages[0], Program([stage.agent for stage in stages], envs, seeds, devices))
        for stages in zip(*(run.agent.stages(steps) for run in runs), strict=True)
    ]


def make_waves(config: Config, runs: list[Run]) -> list[list[int]]:
    """Checks the runs, groups those that can share a program, and splits groups to fit memory."""
    settings = config.run
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        if run.seed == settings.seed:
            check(run.agent, run.env)
        groups.setdefault(jax.tree.structure((run.agent, run.env)), []).append(run)
    waves = []
    for group in groups.values():
        size = 1 if group[0].env.on_host else settings.wave_size or len(group)
        check_wave(config, group[:size], evaluated=False)
        programs = stage_programs(group[:size], settings.steps, devices_for(config, group[:size]))
        needed = max(program.footprint() for _, program in programs)
        first = programs[0][1]
        # Split over devices, a run takes its footprint on each of them.
        needed *= first.sharding.parts_of_a_run
        memories = separate_memories(first.devices)
        size = min(size, max(1, device_memory() * memories // (2 * needed + 1)))
        waves += [group[start : start + size] for start in range(0, len(group), size)]
    for wave in waves:
        check_wave(config, wave)
    return [[run.number for run in wave] for wave in waves]


def check_wave(config: Config, runs: list[Run], evaluated: bool = True) -> None:
    """Raises `BadInput` unless every stage suits the devices and can be evaluated."""
    settings, env = config.run, runs[0].env
    devices, splits_envs = choose_devices(devices_for(config, runs), len(runs), env.on_host)
    for stage in runs[0].agent.stages(settings.steps):
        check(stage.agent, env, devices if splits_envs else 1)
        iterations_for(stage.agent, env, stage.steps)
    if evaluated:
        episodes = settings.eval_episodes or env.eval_episodes
        check_playable(runs[0].agent, AgentState(env.spec, None), env, episodes * len(runs))
