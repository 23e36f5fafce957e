"""`jaxrl study`."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import tyro

from jaxrl import cli
from jaxrl.cli import DONE, Failure, flags
from jaxrl.cli.startup import find_local_code
from jaxrl.errors import BadInput
from jaxrl.importing import require
from jaxrl.runs.studies.running import Study

Names = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="NAME")]
_JOB = {"timeout_min": 24 * 60}  # submitit's own limit is five minutes


@dataclasses.dataclass(kw_only=True)
class Options:
    """Tune every method with the same budget, train the winners on fresh seeds, and compare."""

    file: tyro.conf.Positional[str]
    """The study's TOML file."""
    out: str
    """Its folder. The same command goes on with a study that was begun there."""
    agent: Names = dataclasses.field(default_factory=list)
    """Each my_module:Class that the file names, to allow it to run."""
    env: Names = dataclasses.field(default_factory=list)
    """The same for each my_module:factory."""
    teacher: Names = dataclasses.field(default_factory=list)
    """The same for each my_module:function."""
    executor: Literal["slurm", "local"] | None = None
    """Make each method on each task a job, on a SLURM cluster or in a local process."""
    job_option: flags.Pairs = dataclasses.field(default_factory=list)
    """A parameter of submitit, such as slurm_partition=gpu or gpus_per_node=1."""
    part: int | None = None
    """Train only this method and task, counted from 0, as each job does."""


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(Options, "study", arguments)
    if options.job_option and not options.executor:
        raise BadInput("--job-option is for jobs. Add --executor slurm, or leave it out.")
    if trusted := [*options.agent, *options.env, *options.teacher]:
        find_local_code(agent=next((name for name in trusted if ":" in name), None))
    study = Study(options.file, options.out, trusted, quiet=False)
    if options.part is not None:
        if options.part not in range(count := len(study.design.parts)):
            raise BadInput(f"There is no part {options.part}. Choose from 0 to {count - 1}.")
        study.train(options.part)
        return DONE
    if options.executor and study.unfinished():
        _submit(study, options, arguments)
    study.finish()
    print(f"Wrote the tables and the figures to {options.out}")
    return DONE


class Job:
    """The same command for one part. SLURM may stop it and queue it again, and it then resumes."""

    def __init__(self, arguments: list[str]) -> None:
        self.arguments, self.folder, self.path = arguments, os.getcwd(), list(sys.path)

    def __call__(self) -> None:
        os.chdir(self.folder)
        sys.path[:] = self.path
        if status := cli.main(["study", *self.arguments]):
            raise Failure(f"It ended with status {status}.")

    def checkpoint(self) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _submit(study: Study, options: Options, arguments: Sequence[str]) -> None:
    """Runs the unfinished parts as jobs, and waits for all of them."""
    require("study", "--executor", "submitit")
    import submitit

    given = flags.named_values(options.job_option, "--job-option")
    parameters = _JOB | {name: flags.literal(text) for name, text in given.items()}
    numbers = study.unfinished()
    try:
        executor = submitit.AutoExecutor(study.out.absolute() / "jobs", cluster=options.executor)
        executor.update_parameters(name="jaxrl", **parameters)
        jobs = executor.submit_array([Job([*arguments, "--part", str(n)]) for n in numbers])
    except (AssertionError, NameError, RuntimeError, ValueError) as error:
        raise BadInput(f"Cannot submit the jobs to {options.executor}: {error}") from None
    print(f"Waiting for {len(jobs)} jobs. Their logs are in {executor.folder}", flush=True)
    if failed := [job for job in jobs if job.exception() is not None]:
        raise Failure(
            f"{len(failed)} of {len(jobs)} jobs failed: see {failed[0].paths.stderr}. The same "
            "command goes on with them."
        )
