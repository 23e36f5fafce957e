"""Finds the state that a group of runs starts from: a checkpoint, another run, or a new agent."""

from jaxrl.errors import BadInput
from jaxrl.learning.replay import replays_in
from jaxrl.runs.config.layers import Run
from jaxrl.runs.config.plan import Placement, stage_programs
from jaxrl.runs.execute.agreement import check_same
from jaxrl.runs.execute.session import Session
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.runs.store.edits import check_suits
from jaxrl.runs.store.fine_tuning import Transfer
from jaxrl.runs.store.progress import Progress
from jaxrl.runs.store.reuse import reused_state
from jaxrl.training.program import Program
from jaxrl.training.stacking import stack
from jaxrl.types import Stage

Stages = list[tuple[Stage, Program]]


def check_sources(session: Session, groups: list[Placement]) -> None:
    """Rejects an unsuitable `reuse` or `init_from`, before the run folder is created."""
    settings = session.config.run
    if settings.reuse is not None and settings.init_from is not None:
        raise BadInput("init_from also loads the results of the earlier stages. Leave reuse out.")
    if settings.reuse is not None:
        reused_state(session.config, [run for group in groups for run in group.runs])
    if settings.init_from is not None:
        for runs, devices in groups:
            _transfer(session, runs, stage_programs(runs, settings.steps, devices))


def beginning(
    session: Session, runs: list[Run], stages: Stages, checkpoints: Checkpoints
) -> tuple[Progress, bool]:
    """Returns the progress to start from, and whether training would drop part of the checkpoint.

    This function writes nothing.
    """
    config, programs = session.config, [program for _, program in stages]
    saved = checkpoints.restore(session.warn)
    found = saved and (saved.record["update"], saved.record.get("checksums", {}).get("policy.npz"))
    check_same({"The checkpoint's update and checksum": found}, "Give all the same folder.")
    if saved is not None:
        check_suits(saved, session.folder, config, [run.number for run in runs], session.warn)
        told: list[str] = []
        progress = Progress.from_saved(saved, programs, told.append)
        for text in told:
            session.warn(text)
        # Up to format 2, the best state had its own replay buffer.
        return progress, bool(told or replays_in(progress.best))
    return _first(session, runs, stages), False


def _first(session: Session, runs: list[Run], stages: Stages) -> Progress:
    config, last, (stage, program) = session.config, len(stages) - 1, stages[-1]
    if config.run.reuse is not None:
        previous = stack([reused_state(config, runs)] * len(runs))
        return Progress.at_start(program.init(last, stage, previous), last)
    if config.run.init_from is not None:
        transfer = _transfer(session, runs, stages)
        session.warn(transfer.report())
        program.start_compiling()
        return Progress.at_start(transfer.applied(program.init(last)), last)
    stages[0][1].start_compiling()
    return Progress.at_start(stages[0][1].init())


def clear_after(
    session: Session, runs: list[Run], progress: Progress, checkpoints: Checkpoints
) -> None:
    """Sets aside everything recorded after `progress`, since that part will be trained again."""
    assert session.logs is not None
    for update in checkpoints.updates():
        if update > progress.update:
            kept = session.folder.set_aside(checkpoints.path / str(update), move=True)
            session.warn(f"The damaged checkpoint is now {kept}.")
    checkpoints.prune()
    session.logs.rewind([run.number for run in runs], progress)


def _transfer(session: Session, runs: list[Run], stages: Stages) -> Transfer:
    return Transfer(session.source, stages[-1][1], [run.seed for run in runs], len(stages) > 1)
