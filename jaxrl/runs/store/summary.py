"""summary.json, which records how each run ended, on which hardware, and at what speed."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxrl import __version__
from jaxrl.errors import BadInput
from jaxrl.runs.config import FORMAT
from jaxrl.runs.config.layers import Config, Run
from jaxrl.runs.store.folder import Folder, write_json
from jaxrl.runs.store.progress import Progress
from jaxrl.training.evaluation import outcome
from jaxrl.training.stacking import select


def system() -> dict[str, Any]:
    """Returns the package versions and a description of the hardware."""
    packages = {name: importlib.metadata.version(name) for name in _PACKAGES}
    device = jax.local_devices()[0]
    return {
        "versions": {"jaxrl": __version__, "python": platform.python_version(), **packages},
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "machine": platform.machine(),
            "cores": os.cpu_count(),
            "processes": jax.process_count(),
        },
    }


_PACKAGES = ("jax", "jaxlib", "flax", "optax", "gymnax")
_UNSCORED = {"eval": None, "eval_greedy": None}
# Each run's entry has these settings, since `resume` changes them one group at a time.
RECORDED = ("steps", "eval_max_length")


def read_summary(path: Path, runs: int) -> dict[str, Any] | None:
    """Reads the summary of `runs` runs, or returns None if the file does not exist.

    Raises `BadInput` if it is damaged.
    """
    if not path.exists():
        return None
    try:
        summary = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}," if isinstance(error, json.JSONDecodeError) else ""
        raise BadInput(f"{path}{line} is not valid JSON.") from None
    entries = summary.get("runs") if isinstance(summary, dict) else None
    if not isinstance(entries, list) or len(entries) != runs:
        raise BadInput(f'{path} does not list the {runs} runs of config.toml under "runs".')
    for number, entry in enumerate(entries):
        if not _is_entry(entry):
            raise BadInput(f"{path} lacks the status, the steps or the scores of run {number}.")
    return summary


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("env_steps"), int):
        return False
    scores = [entry[kind] for kind in ("eval", "eval_greedy") if entry.get(kind) is not None]
    return (
        isinstance(entry.get("status"), str)
        and all(isinstance(entry.get(name, 0), int) for name in RECORDED)
        and all(isinstance(each, dict) for each in scores)
        and all(isinstance(x, int | float | None) for each in scores for x in each.values())
    )


class Summary:
    """The contents of summary.json while runs are training.

    Every run is marked as interrupted until it ends, so the file is still correct if the process is
    killed. A resumed run starts from its earlier entry. Without a folder, nothing is read or
    written.
    """

    def __init__(
        self, config: Config, runs: list[Run], folder: Folder | None, warn: Callable[[str], None]
    ) -> None:
        self.folder, self.warn = folder, warn
        self.recorded = {name: getattr(config.run, name) for name in RECORDED}
        self.loss = ""  # why the next write would lose something
        try:
            earlier = folder and read_summary(folder.summary, len(runs))
        except BadInput as error:
            earlier, self.loss = None, str(error)
        earlier = earlier or {"runs": [{}] * len(runs)}
        entries = [
            {"seed": run.seed, "overrides": run.overrides, "env_steps": 0, "status": "interrupted"}
            | _UNSCORED
            | entry
            for run, entry in zip(runs, earlier["runs"], strict=True)
        ]
        self.table: dict[str, Any] = {
            "format": FORMAT,
            "agent": config.agent,
            "env": config.env,
            **system(),
            "compile_seconds": 0.0,
            "train_seconds": 0.0,
            "steps_per_second": 0.0,
            "runs": entries,
        }
        self.table |= {key: notes for key, notes in earlier.items() if key not in self.table}

    def enter(
        self,
        runs: list[Run],
        progress: Progress,
        status: str,
        scores: Mapping[str, Any] | None = None,
    ) -> None:
        """Records a group's results. `status` and `scores` apply to runs that have not diverged."""
        for index, (run, steps) in enumerate(zip(runs, progress.env_steps, strict=True)):
            entry = self.table["runs"][run.number]
            if steps < entry["env_steps"]:
                self.loss = f"Run {run.number} goes back from step {entry['env_steps']:,}."
            entry |= {"seed": run.seed, "overrides": run.overrides, **self.recorded}
            entry |= {"env_steps": steps, "status": status, **_UNSCORED}
            if fault := progress.faults[index]:
                entry |= {"status": "diverged", "fault": fault}
            elif scores:
                for kind, figures in scores.items():
                    entry[kind] = {name: float(values[index]) for name, values in figures.items()}
                state = select(progress.latest, index)
                if text := outcome(run.agent, state, run.env, jax.random.key(run.seed)):
                    entry["outcome"] = text

    def add_timings(self, progress: Progress) -> None:
        table = self.table
        table["compile_seconds"] += progress.compile_seconds
        table["train_seconds"] += progress.train_seconds
        steps = sum(entry["env_steps"] for entry in table["runs"])
        table["steps_per_second"] = steps / (table["train_seconds"] or float("inf"))

    def write(self) -> None:
        if self.folder is None:
            return
        if self.loss:
            kept = self.folder.set_aside(self.folder.summary)
            self.warn(f"{self.loss} Writing a new summary; the old one is now {kept}.")
            self.loss = ""
        write_json(self.folder.summary, self.table)
