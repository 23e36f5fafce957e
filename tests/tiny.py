"""The small run that the tests of run folders share, and ways to look at a folder."""

import json
import sys
from pathlib import Path

from jaxrl.runs.checkpoints import Checkpoints

ROOT = Path(__file__).parents[1]
JAXRL = [sys.executable, "-m", "jaxrl"]

ENV = "tests.probes:Lottery"
SETTINGS = {
    "steps": 960,
    "num_envs": 4,
    "rollout_length": 6,
    "hidden_sizes": 4,
    "epochs": 1,
    "minibatches": 2,
    "memory": "gru",
    "memory_size": 3,
    "anneal_learning_rate": True,
    "normalize_observations": True,
    "normalize_rewards": True,
    "log_every": 72,
    "checkpoint_every": 240,
    "eval_episodes": 8,
}


def as_flags(**changes):
    pairs = (SETTINGS | changes).items()
    return [word for name, x in pairs for word in (f"--{name.replace('_', '-')}", str(x))]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def outcome(folder):
    """All that must be equal between two runs that are the same, bit for bit."""
    arrays = Checkpoints(folder / "checkpoints", 0).restore(print)[1].arrays
    weights = {name: x.tobytes() for name, x in arrays.items()}
    return weights, (folder / "metrics.csv").read_text(), summary(folder)["runs"]
