"""Where log rows go: metrics.csv, TensorBoard, and a user's callback."""

import csv
import io
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxrl.errors import BadInput
from jaxrl.runs.folder import Folder, write_whole

Row = dict[str, Any]
Callback = Callable[[Row], None]

LEADING = ["run", "env_steps", "episode_return", "episode_length"]
PLACE = ("run", "env_steps", "update", "stage")  # these locate a row; the rest are metrics
MAX_TENSORBOARD_RUNS = 64


def read_metrics(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    """The columns and the rows, without a last line that a crash left unfinished."""
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        rows = list(reader)
        for row in rows:
            int(row["run"]), int(row["update"]), [float(value or 0) for value in row.values()]
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise BadInput(f"{path} is damaged ({error!r}). Restore it, or remove it.") from None
    return list(reader.fieldnames or LEADING), rows


class Logs:
    """metrics.csv holds no timing, so that a repeated or resumed run writes the same bytes."""

    def __init__(self, folder: Folder, tensorboard: bool, callback: Callback | None) -> None:
        self.folder, self.tensorboard, self.callback = folder, tensorboard, callback
        self.columns = read_metrics(folder.metrics)[0]
        self.writers: dict[int, Any] = {}

    def rewind(self, runs: list[int], update: int) -> None:
        """Forgets what these runs logged after `update`, because they will log it again."""
        rows, numbers = read_metrics(self.folder.metrics)[1], set(runs)
        kept = [r for r in rows if int(r["run"]) not in numbers or int(r["update"]) <= update]
        self._rewrite(kept)
        if len(kept) < len(rows):
            for run in runs[:MAX_TENSORBOARD_RUNS]:
                shutil.rmtree(self._events_folder(run), ignore_errors=True)
            self._write_events(row for row in kept if int(row["run"]) in numbers)

    def write(self, rows: list[Row], steps_per_second: float) -> None:
        if new := [name for row in rows[:1] for name in row if name not in self.columns]:
            self.columns += new
            self._rewrite(read_metrics(self.folder.metrics)[1])
        with open(self.folder.metrics, "a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns, "nan", lineterminator="\n").writerows(rows)
        timed = [{**row, "steps_per_second": steps_per_second} for row in rows]
        self._write_events(timed)
        if self.callback is not None:
            for row in timed:
                self.callback(row)

    def sync(self) -> None:
        """Puts the rows on the disk, as they must be before the checkpoint that follows them."""
        with open(self.folder.metrics, "ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        while self.writers:
            self.writers.popitem()[1].close()

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, "nan", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_whole(self.folder.metrics, text.getvalue())

    def _events_folder(self, run: int) -> Path:
        return self.folder.tensorboard.absolute() / f"run-{run}"

    def _write_events(self, rows: Iterable[Row]) -> None:
        if not self.tensorboard:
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
