"""What a run shows while it trains: a bar on a terminal, and plain lines when piped."""

import collections
import contextlib
import datetime
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jaxrl.errors import warn
from jaxrl.training.evaluation import onlooker

_FIELDS = ("description", "fields[status]")
_LINES = 10  # for each stage, when piped
_LONGEST_SILENCE = 60  # seconds
EVALUATION_SILENCE = 10.0


def warn_if_cut(lengths: np.ndarray, limit: int) -> None:
    if cut := np.count_nonzero(lengths >= limit):
        warn(
            f"{cut} of {lengths.size} episodes were cut after {limit:,} steps. Set another cut "
            "with --eval-max-length, or give the environment a time limit, such as Gymnasium's "
            "option max_episode_steps."
        )


@contextlib.contextmanager
def evaluating(say: Callable[[str], None], limit: int) -> Iterator[None]:
    """Gives signs of life while an evaluation lasts. A compiled one can tell only its time."""
    ended, began = threading.Event(), time.monotonic()
    latest: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=1)

    def report() -> None:
        while not ended.wait(EVALUATION_SILENCE):
            line = f"Evaluating for {time.monotonic() - began:.0f} s"
            for step, over in latest.copy():
                line += f", at step {int(step):,} with {np.sum(over)} of {len(over)} episodes over"
            say(f"{line}. The cut is at {limit:,} steps (--eval-max-length).")

    token = onlooker.set(lambda *now: latest.append(now))
    (thread := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        onlooker.reset(token)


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
