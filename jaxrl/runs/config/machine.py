"""Chooses the number of devices and the speed optimisations for a run on this machine."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxrl import spaces
from jaxrl.agents import AGENTS
from jaxrl.envs.registry import env_names
from jaxrl.errors import BadInput, warn
from jaxrl.runs.config.layers import Config, Run
from jaxrl.training.checks import check
from jaxrl.training.stacking import select, stack
from jaxrl.training.trainer import count_of, step_size
from jaxrl.tuning.choice import PLAIN, Tuning, current, variants
from jaxrl.tuning.devices import choose_devices, free_devices, worth_splitting


def devices_for(config: Config, runs: list[Run], steps: float | None = None) -> int:
    """Returns the number of devices for runs that train together.

    This is the number that was asked for, or else as many as make training faster.

    Args:
        steps: The run length to plan for, instead of the one in the config.
    """
    settings, run = config.run, runs[0]
    if settings.devices is not None and not settings.auto_devices:
        return settings.devices
    most = free_devices(settings.devices, run.env.on_host)
    if most is None:
        return choose_devices(None, len(runs), run.env.on_host)[0]
    if most > len(runs) and may_split(config, run):
        # For a single run, the recorded number is the one that it used. For a sweep, it is the
        # largest number that any group used.
        is_chosen = settings.devices is not None and len(runs) == config.run_count
        worth = most if is_chosen else _worth_splitting(run, steps or settings.steps)
        for devices in range(min(most, worth), len(runs), -1):
            if _divides(run, settings.steps, devices):
                return devices
    return min(most, len(runs))


def may_split(config: Config, run: Run) -> bool:
    """Returns whether a run's environments may be split over devices automatically.

    Only the built-in agents are known to average over `axis_name` wherever they must.
    """
    return config.agent in AGENTS and (config.env in env_names() or not _calls_python(run))


def with_devices_resumed(config: Config, groups: list[list[int]] | None) -> Config:
    """Chooses the devices of a resumed run, and leaves out those that are missing.

    If the config records no number of devices, no run was split over devices, and none is now.
    """
    existing = jax.device_count()
    if config.run.devices is None and free_devices(None):
        smallest = min(map(len, groups or [[0]]))
        return config.updated(devices=min(smallest, existing), auto_devices=True)
    if (config.run.devices or 1) > existing:
        return config.updated(auto_devices=True)
    return config


def with_choices_recorded(config: Config, devices: list[int]) -> Config:
    """Records the automatic choices, so that the config reproduces the run on any machine.

    `devices` holds the number of devices that each group of runs uses.
    """
    config = config.updated(
        tuning="plain" if current() == PLAIN else config.run.tuning or "default"
    )
    if config.run.devices is None:
        config = config.updated(devices=max(devices), auto_devices=True)
    return config


def without_choices(table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored config without the choices that `with_choices_recorded` added."""
    chosen = ["tuning", "auto_devices", *["devices"] * (table.get("auto_devices") is True)]
    return {name: value for name, value in table.items() if name not in chosen}


def warn_of_missing_devices(config: Config) -> None:
    if config.run.auto_devices and (used := config.run.devices or 1) > jax.device_count():
        warn(f"The run used {used} devices, but there are fewer here. Continuing with those.")


def tuning_for(config: Config, platform: str | None = None) -> Tuning:
    """Returns the config's optimisations, or the default if they are for other hardware."""
    name, known = config.run.tuning, variants(platform)
    # Minibatches are always passed whole, and a CPU pairs nothing by default, so these two names
    # fall back to the default.
    known = dict.fromkeys(["whole", "unpaired"], known["default"]) | known
    if name is None or current() == PLAIN:
        return known["default"] if platform else current()
    if name not in known and "tuning" in config.flagged:
        raise BadInput(f"The tuning {name} is for other hardware. Choose from: {', '.join(known)}.")
    if name not in known:
        warn(f"The tuning {name} is for other hardware. Continuing with the default.")
    tuning = known.get(name, known["default"])
    if jax.process_count() > 1 and tuning.options not in ((), known["default"].options):
        raise BadInput(f"Several processes cannot take the options of {name}. Use XLA_FLAGS.")
    return tuning


def _worth_splitting(run: Run, steps: float) -> int:
    check(run.agent, run.env)
    agent, env = select(stack([(run.agent, run.env)]), 0)  # as a program will trace them
    passes = count_of(run.agent, "epochs") * (run.env.spec.agents or 1)
    return worth_splitting(*step_size(agent, env), passes * steps)


def _calls_python(run: Run) -> bool:
    """Returns whether the environment has side effects, which splitting would reorder or break."""

    def play(key: jax.Array) -> Any:
        action = spaces.zeros(run.env.spec.action, *filter(None, [run.env.spec.agents]))
        return run.env.step(run.env.reset(key, 0.0)[0], action, key, 0.0)

    return bool(jax.make_jaxpr(play)(jax.random.key(0)).effects)


def _divides(run: Run, steps: int, devices: int) -> bool:
    try:
        for stage in run.agent.stages(steps):
            check(stage.agent, run.env, devices)
    except BadInput:
        return False
    return True
