"""`run` and `resume`, which train with logs and checkpoints in a run folder."""

import contextlib
import dataclasses
import os
import tomllib
from typing import Any

import jax

from jaxrl import __version__
from jaxrl.envs.registry import names_code
from jaxrl.errors import BadInput, warn
from jaxrl.runs.config.layers import Config, Run, read_config, resolve
from jaxrl.runs.config.machine import (
    tuning_for,
    warn_of_missing_devices,
    with_choices_recorded,
    with_devices_resumed,
)
from jaxrl.runs.config.naming import AgentSource
from jaxrl.runs.config.plan import Placement, list_runs, make_groups, place
from jaxrl.runs.config.run_settings import flat_names
from jaxrl.runs.config.seeding import seeded
from jaxrl.runs.execute.advice import on_replaced_settings
from jaxrl.runs.execute.agreement import check_same
from jaxrl.runs.execute.beginning import check_sources
from jaxrl.runs.execute.group import Group
from jaxrl.runs.execute.session import Callback, Session
from jaxrl.runs.execute.stopping import Stop, max_over_processes, stop_requests
from jaxrl.runs.execute.teaching import with_teacher
from jaxrl.runs.output.plotting import draw_own_curve
from jaxrl.runs.output.tracking import Tracking, check_tracker
from jaxrl.runs.store.edits import check_not_deleted, flat_settings
from jaxrl.runs.store.extending import keep_if_extended
from jaxrl.runs.store.folder import Folder, write_whole
from jaxrl.runs.store.logs import Logs
from jaxrl.runs.store.network_settings import with_network_settings
from jaxrl.runs.store.summary import Summary
from jaxrl.runs.store.tuned import with_winner
from jaxrl.training.display import Display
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
    """Trains an agent as `jaxrl train` does, and returns the summary of the runs.

    Check each run's "status" in the summary to see whether it finished.

    Args:
        agent: An agent's name, "my_module:Class", an agent class, or an agent object. A name also
            applies the tuned preset for the environment, whereas an object keeps its own settings.
        env: Anything that `make_env` accepts. If `config` is given, `env` and `agent` may be None.
        out: The folder to write the run to. It must not hold a run yet.
        callback: A function that receives each row of metrics.csv as a dict, with
            "steps_per_second" added. It may raise `Stop` to end the run early. Any other exception
            also stops and saves the run, and is then raised again.
        settings: The command line's flags under their Python names, such as `steps` or `gamma`, and
            the dicts `env_options` and `sweep`.
    """
    folder = Folder(out)
    folder.check_name()
    folder.check_unused()
    file = None if config is None else read_config(os.fspath(config))
    flags = {k: os.fspath(x) if isinstance(x, os.PathLike) else x for k, x in settings.items()}
    resolved = resolve(agent, env, preset=preset, file=file, flags=flags)
    resolved, names = (
        with_winner(with_network_settings(resolved)),
        flat_names(type(resolved.prototype)),
    )
    resolved = with_teacher(resolved, is_trusted=names["teacher"] in resolved.flagged)
    if names["track"] not in resolved.flagged:
        _warn_not_tracked(resolved, config)
        resolved = resolved.updated(track=None)
    if resolved.run.log_every is None:
        resolved = resolved.updated(log_every=-(-resolved.run.steps // _LOG_ROWS))
    runs = _checked_runs(resolved, resolved.run.track)
    with seeded(resolved.run.seed), using(tuning_for(resolved)):
        groups = make_groups(resolved, runs)
        resolved = with_choices_recorded(resolved, [group.devices for group in groups])
        resolved = resolved.with_env_defaults(runs[0].env)
        session = Session(resolved, folder, Display(quiet), callback, resolved.run.track)
        check_sources(session, groups)
        if advice := on_replaced_settings(resolved):
            session.warn(advice)
        return _execute(session, runs, groups, is_new=True)


def resume(
    folder: str | os.PathLike[str],
    *,
    steps: int | None = None,
    devices: int | None = None,
    env: Any = None,
    agent: AgentSource | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    track: str | None = None,
    teacher: str | None = None,
    dataset: str | None = None,
) -> dict[str, Any]:
    """Continues a run from its latest checkpoint, and returns the summary.

    Args:
        steps: A new total number of steps. Schedules continue as if this had been the total from
            the start. Before the total is raised from N, a copy of the run is kept in the subfolder
            steps-N.
        devices: The number of devices to continue on.
        env: The environment, which must be given again if it is your own code. The same holds for
            `agent`.
        track: The tracker to send metrics to, "wandb" or "mlflow". Without this argument nothing is
            sent, even if the folder's config names a tracker.
        teacher: DAgger's teacher, which must be given again if it is my_module:function.
        dataset: The file that BC learns from, if it has moved.
    """
    paths = Folder(folder)
    config, stored = paths.read_config(agent, env), paths.read_table()
    config = _on_the_same_env(config, stored.get("env"), env)
    if not isinstance(agent, str):
        config = dataclasses.replace(config, agent=stored.get("agent", config.agent))
    if steps is not None:
        config = config.updated(steps=steps)
    if track is None:
        _warn_not_tracked(config, paths.config)
    else:
        config = config.updated(track=track)
        track = config.run.track
    lessons = {"teacher": teacher, "dataset": dataset}
    config = config.updated(**{k: os.fspath(x) for k, x in lessons.items() if x is not None})
    config = with_teacher(config, is_trusted=teacher is not None)
    numbers = paths.read_groups(config.run_count, warn)
    if devices is None:
        config = with_devices_resumed(config, numbers)
    else:
        config = config.updated(devices=devices, auto_devices=False)
    runs = _checked_runs(config, track)
    if isinstance(config.env_source, str):
        config = config.with_env_defaults(runs[0].env)
    with seeded(config.run.seed), using(tuning_for(config)):
        groups = [place(config, [runs[number] for number in each]) for each in numbers or []]
        groups = groups or make_groups(config, runs)
        session = Session(config, paths, Display(quiet), callback, track)
        return _execute(session, runs, groups, is_new=False)


def _on_the_same_env(config: Config, stored: Any, given: Any) -> Config:
    """Checks that a run resumes on the same environment.

    Only a user's factory may have a new name, as it does when its module has moved.
    """
    if not isinstance(given, str):
        return dataclasses.replace(config, env=stored)
    if given != stored and not (names_code(given) and names_code(str(stored))):
        raise BadInput(f"This run trains on {stored}, so it cannot go on with {given}.")
    return config


def _warn_not_tracked(config: Config, file: object) -> None:
    """Warns that a tracker named in a config file is ignored.

    The file may be someone else's, so it must not be able to send a run to the user's account.
    """
    if (name := config.run.track) is not None and jax.process_index() == 0:
        warn(f"{file} names the tracker {name}, but nothing is sent without --track {name}.")


def _checked_runs(config: Config, track: str | None) -> list[Run]:
    if track is not None:
        check_tracker(track, config.run_count)
    runs = list_runs(config)
    warn_of_missing_devices(config)
    return runs


def _execute(
    session: Session, runs: list[Run], groups: list[Placement], is_new: bool
) -> dict[str, Any]:
    config, folder, text = session.config, session.folder, session.config_text
    numbers, writes = [group.numbers for group in groups], jax.process_index() == 0
    session.display.quiet |= not writes
    with contextlib.ExitStack() as stack:
        session.stop = stack.enter_context(stop_requests())
        if not is_new:
            check_not_deleted(folder, numbers)
        # This also waits until every process has checked the folder, before the first writes to it.
        check_same(_what_to_train(config, numbers), "Start the same command in each.")
        if writes:
            stack.enter_context(folder.locked())
            if is_new:
                folder.check_unused()
                write_whole(folder.config, text)
            session.logs = Logs(folder, config, session.warn)
            if session.track is not None:
                session.tracking = Tracking(session.track, folder, config, runs)
        stack.callback(session.close)
        summary = Summary(config, runs, folder if writes else None, session.warn)
        for number, placement in enumerate(groups):
            title = f"{config.agent} {config.env}"
            title += f" group {number + 1}/{len(groups)}" if len(groups) > 1 else ""
            group = Group(session, number, placement, title)
            # Only at this point is the checkpoint known to suit these settings.
            if writes and number == 0:
                keep_if_extended(folder, config.run.steps, session.warn)
                folder.write_plan(text, numbers, session.warn)
            goes_on = _train(session, group, summary)
            del group  # frees its replay buffers before the next group allocates its own
            if not goes_on or max_over_processes(session.raised is not None)[0]:
                break
        if writes and (goes_on or isinstance(session.raised, Stop)):
            draw_own_curve(folder)
    if not isinstance(session.raised, Stop | None):
        raise session.raised
    return summary.table


def _what_to_train(config: Config, groups: list[list[int]]) -> dict[str, Any]:
    table = {k: x for k, x in tomllib.loads(config.to_toml()).items() if k != "format"}
    settings = flat_settings(table, type(config.prototype))
    defaults = {f"env_defaults.{name}": value for name, value in config.env_defaults.items()}
    first = {"jaxrl's version": __version__, "steps": config.run.steps}
    last = {"devices": config.run.devices, "the size of each group": list(map(len, groups))}
    return first | settings | {"sweep": list(config.sweep)} | defaults | last


def _train(session: Session, group: Group, summary: Summary) -> bool:
    """Trains one group of runs and records how it ended. Returns whether the group is finished."""
    progress = group.progress
    if group.has_work:
        summary.enter(group.runs, progress, "interrupted")
        summary.write()
    else:
        session.display.say(f"{group.title} has had all its steps. --steps sets a larger total.")
    is_over = group.train()
    session.display.end()
    raised, scores = session.raised, {}
    is_scored = isinstance(raised, Stop) or (is_over and raised is None)
    has_agent = progress.stage == len(group.stages) - 1 and progress.iteration > 0
    if is_scored and has_agent and progress.healthy.any():
        scores = group.final_scores()
        is_over &= bool(scores)
    status = "finished" if is_over and scores else "interrupted" if raised is None else "stopped"
    summary.enter(group.runs, progress, status, scores)
    summary.add_timings(progress)
    if session.logs is not None:
        session.logs.close()
    summary.write()
    if session.tracking is not None:
        session.tracking.finish(summary.table)
    return is_over
