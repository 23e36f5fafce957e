"""The `jaxrl resume` command."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import tyro

from jaxrl.cli import flags
from jaxrl.cli.cluster import Cluster, reporting_loss
from jaxrl.cli.report import conclude
from jaxrl.cli.startup import find_local_code, make_recorded_devices
from jaxrl.runs import resume
from jaxrl.runs.store.folder import Folder


@dataclasses.dataclass(kw_only=True)
class Resume(flags.Stored):
    """Continue a run from its latest checkpoint."""

    steps: Annotated[str | None, tyro.conf.arg(metavar="N")] = None
    """A new total number of environment steps, including those already taken."""
    devices: int | None = None
    """Continue on this number of devices."""
    track: Literal["wandb", "mlflow"] | None = None
    """Also send the metrics to this tracker. Without this flag, nothing is sent."""
    teacher: str | None = None
    """DAgger's teacher. It must be given again if it is your own my_module:function."""
    dataset: str | None = None
    """The file that bc learns from, if it has moved."""
    cluster: Cluster = dataclasses.field(default_factory=Cluster)


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(Resume, "resume", arguments)
    make_recorded_devices(Folder(options.folder).config)
    options.cluster.join()
    steps: Any = options.steps  # text such as 1e6, which is parsed like any setting
    more = (["--track", options.track] if options.track else []) + options.cluster.flags()
    more += ["--teacher", options.teacher] if options.teacher else []
    find_local_code(teacher=options.teacher)
    again = flags.resume_command(options.folder, options.agent, options.env, *more)
    with reporting_loss(again):
        summary = resume(
            options.folder,
            steps=steps,
            devices=options.devices,
            env=options.env,
            agent=options.agent,
            track=options.track,
            teacher=options.teacher,
            dataset=options.dataset,
        )
    return conclude(summary, options.folder, *more)
