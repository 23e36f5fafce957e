"""Sends metrics to Weights & Biases or MLflow, with one tracked run for each jaxrl run.

Call `check_tracker` before the folder is created. The process that writes the folder then creates a
`Tracking`, calls `write` for each batch of rows and `finish` with the summary, and always calls
`close`.
"""

import contextlib
import functools
import importlib.util
import json
import math
import os
import re
import time
import tomllib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from jaxrl.errors import BadInput, unknown, warn
from jaxrl.runs.config.layers import Config, Run
from jaxrl.runs.store.folder import Folder, write_json

MAX_TRACKED_RUNS = 64
_PROJECT = "jaxrl"

Numbers = dict[str, float]


class WandbRun:
    """A run in the project WANDB_PROJECT. Its local files go in the run folder, or WANDB_DIR.

    `wandb agent` and `wandb launch` assign one id to the whole trial. The first run takes it.
    """

    opened: ClassVar[set[str]] = set()  # the ids of this process's runs

    def __init__(
        self, known: str | None, name: str, settings: dict[str, Any], folder: Folder
    ) -> None:
        import wandb

        defaults = wandb.setup().settings
        trial = defaults.run_id if defaults.sweep_id or defaults.launch else None
        taken = {*self.opened, wandb.run and wandb.run.id}
        start = functools.partial(
            wandb.init,
            resume="allow" if known else None,
            reinit="create_new",
            group=defaults.run_group or folder.path.resolve().name,
            name=name,
            dir=os.environ.get("WANDB_DIR") or folder.path.resolve(),
            settings=wandb.Settings(console="off", quiet=True),  # the runs share one console
        )
        if trial and (known == trial if known else trial not in taken):
            self.run = start()
        else:
            with _outside_the_trial(defaults):
                self.run = start(id=known or uuid.uuid4().hex, project=defaults.project or _PROJECT)
        self.id = self.run.id
        self.opened.add(self.id)
        self.run.config.update(settings, allow_val_change=True)
        self.run.define_metric("*", step_metric="env_steps")

    def log(self, steps: int, numbers: Numbers) -> None:
        self.run.log({**numbers, "env_steps": steps})

    def end(self, status: str, steps: int, numbers: Numbers) -> None:
        self.run.summary.update({**numbers, "status": status})
        self.run.finish(exit_code=int(status in ("diverged", "interrupted")))


@contextlib.contextmanager
def _outside_the_trial(defaults: Any) -> Iterator[None]:
    """Hides the sweep or launch from wandb, which would otherwise ignore a given id."""
    sweep, launch = defaults.sweep_id, defaults.launch
    defaults.sweep_id, defaults.launch = None, False
    try:
        yield
    finally:
        defaults.sweep_id, defaults.launch = sweep, launch


class MlflowRun:
    """A run in the experiment MLFLOW_EXPERIMENT_NAME, at MLFLOW_TRACKING_URI."""

    def __init__(
        self, known: str | None, name: str, settings: dict[str, Any], folder: Folder
    ) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self.client = MlflowClient()
        if known:
            run = self.client.get_run(known)
            self.client.update_run(known, status="RUNNING")
        else:
            tags = {"folder": str(folder.path.resolve())}
            run = self.client.create_run(self._experiment(), tags=tags, run_name=name)
        self.id, stored = run.info.run_id, run.data.params
        texts = {_mlflow_key(key): str(value) for key, value in settings.items()}
        # An MLflow parameter cannot change, so a setting that changes on resuming becomes a tag.
        changed = {key: text for key, text in texts.items() if stored.get(key, text) != text}
        self.client.log_batch(
            self.id,
            params=[Param(key, text) for key, text in texts.items() if key not in stored],
            tags=[RunTag(f"resumed.{key}", text) for key, text in changed.items()],
        )

    def log(self, steps: int, numbers: Numbers) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(_mlflow_key(key), x, now, steps) for key, x in numbers.items()]
        self.client.log_batch(self.id, metrics)

    def end(self, status: str, steps: int, numbers: Numbers) -> None:
        self.log(steps, numbers)
        self.client.set_tag(self.id, "status", status)
        theirs = {"finished": "FINISHED", "diverged": "FAILED"}.get(status, "KILLED")
        self.client.set_terminated(self.id, theirs)

    def _experiment(self) -> str:
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return number
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        found = self.client.get_experiment_by_name(name)
        return found.experiment_id if found else self.client.create_experiment(name)


TRACKERS: dict[str, type[WandbRun | MlflowRun]] = {"wandb": WandbRun, "mlflow": MlflowRun}


def check_tracker(name: str, runs: int) -> None:
    """Raises `BadInput` unless this tracker is installed and can take this many runs."""
    if name not in TRACKERS:
        raise unknown("tracker", name, TRACKERS)
    if runs > MAX_TRACKED_RUNS:
        raise BadInput(
            f"{runs} runs are over the limit of {MAX_TRACKED_RUNS} for --track. "
            "Split the sweep, or leave --track out: metrics.csv holds every run."
        )
    # wandb creates folders named after itself, which import as empty packages.
    if (found := importlib.util.find_spec(name)) is None or found.origin is None:
        raise BadInput(
            f"--track {name} needs the {name} extra. "
            f"In the folder of jaxrl's source, run: pip install '.[{name}]'"
        )


class Tracking:
    """The tracked runs of one folder. If the tracker fails, it is disabled after one warning."""

    def __init__(self, name: str, folder: Folder, config: Config, runs: Sequence[Run]) -> None:
        self.name, self.folder, self.runs = name, folder, runs
        self.table = tomllib.loads(config.to_toml())
        self.ids_file = folder.path / f"{name}-runs.json"
        self.open: dict[int, WandbRun | MlflowRun] = {}
        self.ended: set[int] = set()
        self.failed = False

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Sends rows of metrics.csv. A run's first row begins or continues its tracked run."""
        for row in rows:
            if not self.failed:
                with self._survived():
                    metrics = {key: x for key, x in row.items() if key not in ("run", "env_steps")}
                    self._tracked(int(row["run"])).log(int(row["env_steps"]), _finite(metrics))

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Ends the runs that have begun, with their final scores. Call it after any group ends."""
        for number, entry in enumerate(summary["runs"]):
            is_over = entry["status"] != "interrupted" and number not in self.ended
            if not self.failed and (number in self.open or is_over):
                scores = {
                    f"final_{kind}/{key}": x
                    for kind in ("eval", "eval_greedy")
                    for key, x in (entry[kind] or {}).items()
                }
                with self._survived():
                    self._tracked(number).end(entry["status"], entry["env_steps"], _finite(scores))
                    del self.open[number]
                    self.ended.add(number)

    def close(self) -> None:
        """Ends the runs that are still open, and marks them as interrupted."""
        with self._survived():
            while self.open:
                self.open.popitem()[1].end("interrupted", 0, {})

    def _tracked(self, number: int) -> WandbRun | MlflowRun:
        if number not in self.open:
            run = self.runs[number]
            ids = self._ids()
            swept = [f"{key}={value}" for key, value in run.overrides.items()]
            name = " ".join([self.folder.path.resolve().name, *swept, f"seed {run.seed}"])
            tracker = TRACKERS[self.name]
            self.open[number] = tracker(
                ids.get(str(number)), name, self._settings(run), self.folder
            )
            write_json(self.ids_file, ids | {str(number): self.open[number].id})
        return self.open[number]

    def _ids(self) -> dict[str, str]:
        try:
            return json.loads(self.ids_file.read_bytes()) if self.ids_file.exists() else {}
        except ValueError as error:
            raise BadInput(
                f"{self.ids_file} is not valid JSON. Correct it, or remove it to begin new "
                f"tracked runs. {error}"
            ) from None

    def _settings(self, run: Run) -> dict[str, Any]:
        plain = {key: x for key, x in self.table.items() if not isinstance(x, dict)}
        given = self.table.get("env_defaults", {}) | self.table["env_options"]
        options = {f"env_options.{key}": x for key, x in given.items()}
        swept = {re.sub(r"^env\.", "env_options.", key): x for key, x in run.overrides.items()}
        return plain | options | swept | {"seed": run.seed, "run": run.number}

    @contextlib.contextmanager
    def _survived(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                warn(
                    f"{self.name} failed, and gets no more rows ({type(error).__name__}: "
                    f"{str(error)[:300]}). Training continues, and {self.folder.metrics} has all "
                    "the rows."
                )
            self.failed = True


def _finite(values: Mapping[str, Any]) -> Numbers:
    return {key: float(x) for key, x in values.items() if x is not None and math.isfinite(x)}


def _mlflow_key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
