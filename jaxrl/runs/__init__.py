"""Runs with side effects: the run folder, checkpoints, logs, plots, video and export."""

from jaxrl.runs.execute.runner import resume, run
from jaxrl.runs.execute.stopping import Stop
from jaxrl.runs.output.comparing import compare
from jaxrl.runs.output.exporting import export
from jaxrl.runs.output.plotting import plot
from jaxrl.runs.output.video import record
from jaxrl.runs.store.loading import load, load_env

__all__ = ["Stop", "compare", "export", "load", "load_env", "plot", "record", "resume", "run"]
