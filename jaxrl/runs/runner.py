"""`run` and `resume`: training with a run folder."""

import contextlib
import dataclasses
import os
from typing import Any

import jax

from jaxrl.envs.registry import names_code
from jaxrl.errors import BadInput
from jaxrl.runs.config import Config, Run, read_config, resolve
from jaxrl.runs.display import Display
from jaxrl.runs.folder import Folder, write_json, write_whole
from jaxrl.runs.logs import Callback, Logs
from jaxrl.runs.machine import (
    tuning_for,
    warn_of_missing_devices,
    with_choices_recorded,
    with_devices_resumed,
    with_winner,
)
from jaxrl.runs.naming import AgentSource
from jaxrl.runs.plan import check_wave, list_runs, make_waves
from jaxrl.runs.plotting import draw_own_curve
from jaxrl.runs.reuse import reused_state
from jaxrl.runs.stopping import largest, stop_requests
from jaxrl.runs.summary import add_timings, add_wave, new_summary
from jaxrl.runs.wave import Session, Wave
from jaxrl.tuning.choice import using

_LOG_ROWS = 100


def run(
    agent: AgentSource | None,
    env: Any,
    out: str | os.PathLike[str],
    *,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Does what `jaxrl train` does, and returns the summary. See each run's "status" in it.

    Args:
        agent: A name, which brings the tuned preset; "my_module:Class" or the class itself; or an
            agent, which keeps its own settings.
        env: Whatever `make_env` takes. With `config`, this and `agent` may be None.
        out: The run folder, which must not hold a run yet.
        callback: Gets each row of metrics.csv as a dict, with "steps_per_second" added.
        settings: The command line's flags by their Python names, such as `steps` or `gamma`, and
            the dicts `env_options` and `sweep`.
    """
    folder = Folder(out)
    folder.check_unused()
    file = None if config is None else read_config(os.fspath(config))
    resolved = with_winner(resolve(agent, env, preset=preset, file=file, flags=settings))
    if resolved.run.log_every is None:
        resolved = resolved.updated(log_every=-(-resolved.run.steps // _LOG_ROWS))
    runs = list_runs(resolved)
    warn_of_missing_devices(resolved)
    with using(tuning_for(resolved)):
        waves = make_waves(resolved, runs)
        if resolved.run.reuse is not None:
            reused_state(resolved, runs)  # refuses an unsuitable run before the folder is made
        resolved = with_choices_recorded(resolved, [[runs[n] for n in wave] for wave in waves])
        return _execute(resolved, runs, waves, folder, Display(quiet), callback, is_new=True)


def resume(
    folder: str | os.PathLike[str],
    *,
    steps: int | None = None,
    devices: int | None = None,
    env: Any = None,
    agent: AgentSource | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Goes on from the latest checkpoint, and returns the summary.

    Args:
        steps: A new total. Schedules continue as if it had been the total all along.
        devices: Another number of devices.
        env: Needed again if the environment is your own code; `agent` likewise.
    """
    paths, display = Folder(folder), Display(quiet)
    config, stored = paths.read_config(agent, env), paths.read_table()
    config = _on_the_same_env(config, stored.get("env"), env)
    if not isinstance(agent, str):
        config = dataclasses.replace(config, agent=stored.get("agent", config.agent))
    if steps is not None:
        config = config.updated(steps=steps)
    runs = list_runs(config)
    waves = paths.read_waves(len(runs))
    if devices is None:
        config = with_devices_resumed(config, waves)
    else:
        config = config.updated(devices=devices, auto_devices=False)
    warn_of_missing_devices(config)
    with using(tuning_for(config)):
        waves = waves or make_waves(config, runs)
        for wave in waves:
            check_wave(config, [runs[number] for number in wave])
        return _execute(config, runs, waves, paths, display, callback, is_new=False)


def _on_the_same_env(config: Config, stored: Any, given: Any) -> Config:
    """Only a factory may go by another name, as it does when its module has moved."""
    if not isinstance(given, str):
        return dataclasses.replace(config, env=stored)
    if given != stored and not (names_code(given) and names_code(str(stored))):
        raise BadInput(f"This run trains on {stored}, so it cannot go on with {given}.")
    return config


def _execute(
    config: Config,
    runs: list[Run],
    waves: list[list[int]],
    folder: Folder,
    display: Display,
    callback: Callback | None,
    is_new: bool,
) -> dict[str, Any]:
    text, summary = config.to_toml(), new_summary(config, runs, folder)
    writes = jax.process_index() == 0
    display.quiet |= not writes
    with contextlib.ExitStack() as stack:
        stop, logs = stack.enter_context(stop_requests()), None
        stack.callback(display.end)
        largest(0)  # every process has checked the folder before the first one writes to it
        if writes:
            stack.enter_context(folder.locked())
            if is_new:
                folder.check_unused()
            logs = Logs(folder, config.run.tensorboard, callback)
            stack.callback(logs.close)
        if writes and is_new:
            write_whole(folder.config, text)
        session = Session(config, folder, display, logs, stop)
        for number, members in enumerate(waves):
            title = f"{config.agent} {config.env}"
            title += f" wave {number + 1}/{len(waves)}" if len(waves) > 1 else ""
            wave = Wave(session, number, [runs[member] for member in members], title)
            # Only now is it certain that the checkpoint suits these settings.
            if writes and number == 0:
                write_whole(folder.config, text)
                write_json(folder.waves, waves)
            if writes and wave.has_work:
                add_wave(summary, wave, {})
                write_json(folder.summary, summary)
            if not wave.has_work:
                display.say(f"{title} has had all its steps. --steps sets a larger total.")
            reached_end = wave.train()
            display.end()
            scores = {}
            if reached_end and wave.standing.healthy.any():
                reached_end = bool(scores := wave.final_scores())
            add_wave(summary, wave, scores)
            add_timings(summary, wave)
            if logs is not None:
                logs.close()
                write_json(folder.summary, summary)
            if not reached_end:
                return summary
        if writes:
            draw_own_curve(folder)
    return summary
