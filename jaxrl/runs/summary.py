"""summary.json: how each run ended, on what, and how fast."""

import contextlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping
from typing import Any

import jax

from jaxrl import __version__
from jaxrl.runs.config import FORMAT, Config, Run
from jaxrl.runs.folder import Folder
from jaxrl.runs.wave import Wave
from jaxrl.training.evaluation import outcome
from jaxrl.training.program import select


def system() -> dict[str, Any]:
    """The versions and the hardware."""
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
_UNFINISHED = {"status": "interrupted", "eval": None, "eval_greedy": None}


def new_summary(config: Config, runs: list[Run], folder: Folder) -> dict[str, Any]:
    """Every run counts as interrupted until it ends, which stays true if the process is killed.

    A resumed run starts from its earlier entry.
    """
    entries = [
        {"seed": r.seed, "overrides": r.overrides, "env_steps": 0, **_UNFINISHED} for r in runs
    ]
    with contextlib.suppress(
        FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError
    ):
        earlier = json.loads(folder.summary.read_bytes())["runs"]
        entries = [new | old for new, old in zip(entries, earlier, strict=True)]
    return {
        "format": FORMAT,
        "agent": config.agent,
        "env": config.env,
        **system(),
        "compile_seconds": 0.0,
        "train_seconds": 0.0,
        "steps_per_second": 0.0,
        "runs": entries,
    }


def add_wave(summary: dict[str, Any], wave: Wave, scores: Mapping[str, Any]) -> None:
    """Enters a wave's results. Without its final scores, it counts as unfinished."""
    standing = wave.standing
    for index, (run, steps) in enumerate(zip(wave.runs, standing.env_steps, strict=True)):
        entry = summary["runs"][run.number]
        entry |= {"env_steps": steps, **_UNFINISHED}
        if fault := standing.faults[index]:
            entry |= {"status": "diverged", "fault": fault}
        elif scores:
            entry["status"] = "finished"
            for kind, figures in scores.items():
                entry[kind] = {name: float(values[index]) for name, values in figures.items()}
            state = select(standing.latest, index)
            if text := outcome(run.agent, state, run.env, jax.random.key(run.seed)):
                entry["outcome"] = text


def add_timings(summary: dict[str, Any], wave: Wave) -> None:
    summary["compile_seconds"] += wave.standing.compile_seconds
    summary["train_seconds"] += wave.standing.train_seconds
    steps = sum(entry["env_steps"] for entry in summary["runs"])
    summary["steps_per_second"] = steps / (summary["train_seconds"] or float("inf"))
