"""Runs with side effects: the run folder, checkpoints, logs, plots, video and export."""

from jaxrl.runs.deploy.exporting import export
from jaxrl.runs.deploy.policy import Policy
from jaxrl.runs.execute.runner import resume, run
from jaxrl.runs.execute.saving import save
from jaxrl.runs.execute.stopping import Stop
from jaxrl.runs.output.comparing import compare
from jaxrl.runs.output.plotting import plot
from jaxrl.runs.output.video import record
from jaxrl.runs.store.loading import load, load_env
from jaxrl.runs.studies.running import study

__all__ = [
    "Policy",
    "Stop",
    "compare",
    "export",
    "load",
    "load_env",
    "plot",
    "record",
    "resume",
    "run",
    "save",
    "study",
]
