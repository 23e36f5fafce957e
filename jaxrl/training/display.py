"""Shows how far training is: a bar in a terminal or a notebook, and plain lines when piped."""

import datetime
import math
import sys
import time

import jax
import jax.numpy as jnp
from jax import Array
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jaxrl.types import Metrics

_FIELDS = ("description", "fields[status]")
_LINES = 10  # for each stage, when piped
_LONGEST_SILENCE = 60  # seconds
_WIDTH = 20  # of the bar, in characters
_REPORTS = 500  # the most that one call of `train` makes


class Display:
    """Progress, on standard output."""

    def __init__(self, quiet: bool) -> None:
        self.quiet, self.bar = quiet, Progress(disable=True)
        self.title, self.shown, self.shown_at = "", 0, 0.0
        self.line: str | None = None  # in a notebook, where rich's bar would need ipywidgets

    def begin(self, title: str) -> None:
        self.end()
        self.title, self.shown, self.shown_at = title, -1, time.monotonic()
        if not self.quiet and Console().is_jupyter:
            self.line = ""
        elif not self.quiet and sys.stdout.isatty():
            name, status = (TextColumn(f"{{task.{x}}}", markup=False) for x in _FIELDS)
            self.bar = Progress(
                name, BarColumn(_WIDTH), TaskProgressColumn(), status, console=Console()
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
        elif self.line is not None:
            bar = ("█" * round(done * _WIDTH)).ljust(_WIDTH, "░")
            self.line = f"{self.title} {bar} {done:4.0%}  {status}".ljust(len(self.line))
            print(f"\r{self.line}", end="", flush=True)
        elif int(done * _LINES) > self.shown or time.monotonic() > self.shown_at + _LONGEST_SILENCE:
            self.shown, self.shown_at = int(done * _LINES), time.monotonic()
            self.say(f"{self.title} {done:4.0%}  {status}")

    def say(self, line: str) -> None:
        if not self.quiet:
            print(line, flush=True)

    def end(self) -> None:
        if self.line:
            print(flush=True)
        self.line = None
        if self.bar.task_ids:
            self.bar.stop()
            self.bar = Progress(disable=True)


class TrainBar:
    """The bar of `jaxrl.train`. The compiled program calls it, so it also works under `jit`."""

    def __init__(self) -> None:
        self.display, self.mean_return = Display(quiet=False), math.nan
        self.start = 0.0, 0.0  # the time and the steps of the first report

    def report(self, index: Array, iterations: int, metrics: Metrics) -> None:
        """Within the compiled loop, after each iteration."""
        is_due = (index % -(-iterations // _REPORTS) == 0) | (index == iterations - 1)
        arguments = index, iterations, _mean_over_runs(jax.lax.stop_gradient(figures_of(metrics)))
        jax.lax.cond(is_due, lambda: jax.debug.callback(self.show, *arguments), lambda: None)

    def show(self, index: Array | int, iterations: Array | int, figures: Array) -> None:
        (mean_return, steps), done = figures.tolist(), int(index)
        if done == 0:
            self.display.begin("Training")
            self.mean_return, self.start = math.nan, (time.monotonic(), steps)
        if math.isfinite(mean_return):
            self.mean_return = mean_return
        seconds, left = time.monotonic() - self.start[0], int(iterations) - done - 1
        speed, wait = (steps - self.start[1]) / max(seconds, 1e-9), left * seconds / max(done, 1)
        self.display.advance(1 - left / int(iterations), self.mean_return, speed, wait)
        if not left:
            self.display.end()


def figures_of(metrics: Metrics) -> Array:
    return jnp.stack([metrics["episode_return"], metrics["env_steps"]])


@jax.custom_batching.custom_vmap
def _mean_over_runs(figures: Array) -> Array:
    """Under `vmap` there is one report, of the runs' means."""
    return figures


_mean_over_runs.def_vmap(lambda size, batched, x: (_mean_over_runs(jnp.nanmean(x, 0)), False))
