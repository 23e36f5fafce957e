"""Runs with side effects: the run folder, checkpoints, logs, plots, video and export."""

from jaxrl.runs.exporting import export
from jaxrl.runs.loading import load
from jaxrl.runs.plotting import plot
from jaxrl.runs.runner import resume, run
from jaxrl.runs.video import record

__all__ = ["export", "load", "plot", "record", "resume", "run"]
