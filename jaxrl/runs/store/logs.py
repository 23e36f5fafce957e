"""Writes the logged metrics to metrics.csv and TensorBoard."""

import contextlib
import csv
import io
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxrl.runs.config.layers import Config
from jaxrl.runs.store.folder import Folder, naming_errors, write_whole
from jaxrl.runs.store.metrics import PLACE, describe_gaps, gaps, read_metrics
from jaxrl.runs.store.progress import Progress

Row = dict[str, Any]

MAX_TENSORBOARD_RUNS = 64
_SUCCESS = "episode_success"  # this column appears only once the environment has reported it


class Logs:
    """The logs of a run folder.

    metrics.csv holds no timings, so that a repeated or resumed run writes exactly the same file.
    """

    def __init__(self, folder: Folder, config: Config, warn: Callable[[str], None]) -> None:
        self.folder, self.settings, self.warn = folder, config.run, warn
        self.columns = read_metrics(folder.metrics, runs=config.run_count)[0]
        self.writers: dict[int, Any] = {}

    def rewind(self, runs: list[int], progress: Progress) -> None:
        """Removes the rows that these runs logged after `progress`, which they will log again."""
        path, losses = self.folder.metrics, list[str]()
        rows = read_metrics(path, warn=losses.append)[1]
        own: dict[int, list[Row]] = {run: [] for run in runs}
        updates = progress.latest.updates.tolist() if progress.update else [-1] * len(runs)
        last = dict(zip(runs, updates, strict=True))
        kept = [row for row in rows if int(row["update"]) <= last.get(int(row["run"]), math.inf)]
        for row in kept:
            own.get(int(row["run"]), []).append(row)
        if dropped := len(rows) - len(kept):
            losses.append(f"{path} has {dropped} rows from after the checkpoint, to be made again.")
        if losses:
            self.warn(f"{' '.join(losses)} The old file is now {self.folder.set_aside(path)}.")
        self._rewrite(kept)
        if missing := self._missing(own, progress):
            self.warn(f"{missing} Put them back from a copy, or the curve will show the gap.")
        if dropped:
            for events in filter(Path.exists, map(self._events_folder, runs)):
                if missing:  # the events may be the last copy of those rows
                    self.folder.set_aside(events)
                shutil.rmtree(events)
            self._write_events(row for rows in own.values() for row in rows)

    def write(self, rows: list[Row], steps_per_second: float) -> list[Row]:
        """Appends the rows to the logs, and returns them with "steps_per_second" added."""
        path = self.folder.metrics
        if _SUCCESS not in self.columns and all(math.isnan(x.get(_SUCCESS, 0)) for x in rows):
            rows = [{name: x for name, x in row.items() if name != _SUCCESS} for row in rows]
        if new := [name for row in rows[:1] for name in row if name not in self.columns]:
            self.columns += new
            self._rewrite(read_metrics(path)[1])
        with naming_errors(path), open(path, "a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns, "nan", lineterminator="\n").writerows(rows)
        timed = [{**row, "steps_per_second": steps_per_second} for row in rows]
        with naming_errors(self.folder.tensorboard):
            self._write_events(timed)
        return timed

    def sync(self) -> None:
        """Flushes the rows to the disk. This must happen before the next checkpoint is saved."""
        with naming_errors(self.folder.metrics), open(self.folder.metrics, "ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        while self.writers:
            # Each event was flushed, so any error here has already been raised once.
            with contextlib.suppress(OSError):
                self.writers.popitem()[1].close()

    def _missing(self, rows: dict[int, list[Row]], progress: Progress) -> str:
        found = {}
        each = rows, progress.latest.updates, progress.env_steps, progress.healthy
        for run, update, steps, healthy in zip(*each, strict=True):
            now = {"update": update, "stage": progress.stage, "env_steps": steps}
            # If no metrics are waiting to be logged, a row was written just before the checkpoint.
            ahead, end = ([now], 0) if progress.totals else ([], steps)
            ahead, end = (ahead, end) if healthy else ([], 0)
            found[run] = gaps(rows[run] + ahead, self.settings.log_every, end)
        return describe_gaps(self.folder.metrics, found)

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, "nan", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_whole(self.folder.metrics, text.getvalue())

    def _events_folder(self, run: int) -> Path:
        return self.folder.tensorboard.absolute() / f"run-{run}"

    def _write_events(self, rows: Iterable[Row]) -> None:
        if not self.settings.tensorboard:
            return
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

        for row in rows:
            if (run := int(row["run"])) >= MAX_TENSORBOARD_RUNS:
                continue
            if run not in self.writers:
                self._events_folder(run).mkdir(parents=True, exist_ok=True)
                prefix = str(self._events_folder(run) / "events")
                self.writers[run] = EventsWriter(prefix, f".{time.time_ns()}")
            event = Event(wall_time=time.time(), step=int(row["env_steps"]))
            for name, value in row.items():
                if name not in PLACE and math.isfinite(number := float(value or "nan")):
                    event.summary.value.add(tag=name, simple_value=number)
            self.writers[run].write_event(event)
            self.writers[run].flush()
