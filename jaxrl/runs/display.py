"""What a run shows while it trains: a bar on a terminal, and plain lines when piped."""

import datetime
import math
import sys
import time

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jaxrl.training.evaluation import MAX_LENGTH

_FIELDS = ("description", "fields[status]")
_LINES = 10  # for each stage, when piped
_LONGEST_SILENCE = 60  # seconds


def warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn_if_cut(lengths: np.ndarray) -> None:
    if cut := np.count_nonzero(lengths >= MAX_LENGTH):
        warn(
            f"{cut} of {lengths.size} episodes were cut after {MAX_LENGTH:,} steps. Give the "
            "environment a time limit, such as Gymnasium's option max_episode_steps."
        )


class Display:
    """Progress, on standard output."""

    def __init__(self, quiet: bool) -> None:
        self.quiet, self.bar = quiet, Progress(disable=True)
        self.title, self.shown, self.shown_at = "", 0, 0.0

    def begin(self, title: str) -> None:
        self.end()
        self.title, self.shown, self.shown_at = title, -1, time.monotonic()
        if not self.quiet and sys.stdout.isatty():
            name, status = (TextColumn(f"{{task.{x}}}", markup=False) for x in _FIELDS)
            self.bar = Progress(
                name, BarColumn(20), TaskProgressColumn(), status, console=Console()
            )
            self.bar.add_task(title, total=1, status="compiling")
            self.bar.start()

    def advance(self, done: float, mean_return: float, speed: float, seconds_left: float) -> None:
        """`done` runs from 0 to 1."""
        score = f"{mean_return:.4g}" if math.isfinite(mean_return) else "-"
        left = datetime.timedelta(seconds=round(seconds_left))
        status = f"return {score}  {speed:,.0f} steps/s  {left} left"
        if self.bar.task_ids:
            self.bar.update(self.bar.task_ids[0], completed=done, status=status)
        elif int(done * _LINES) > self.shown or time.monotonic() > self.shown_at + _LONGEST_SILENCE:
            self.shown, self.shown_at = int(done * _LINES), time.monotonic()
            self.say(f"{self.title} {done:4.0%}  {status}")

    def say(self, line: str) -> None:
        if not self.quiet:
            print(line, flush=True)

    def end(self) -> None:
        if self.bar.task_ids:
            self.bar.stop()
            self.bar = Progress(disable=True)
