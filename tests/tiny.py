"""The small run that the tests of run folders share, and ways to look at a folder."""

import csv
import json
import sys
from pathlib import Path

from jaxrl import runs
from jaxrl.runs.store.checkpoints import Checkpoints

ROOT = Path(__file__).parents[1]
JAXRL = [sys.executable, "-m", "jaxrl"]

ENV = "tests.probes:Lottery"
SETTINGS = {
    "steps": 960,
    "count_idle_steps": True,  # so there are 40 updates, whatever the episodes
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


def train(folder, agent="ppo", env=ENV, **changes):
    return runs.run(agent, env, folder, quiet=True, **SETTINGS | changes)


def rows(folder):
    with open(folder / "metrics.csv") as file:
        return list(csv.DictReader(file))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def outcome(folder):
    """All that must be equal between two runs that are the same, bit for bit."""
    arrays = Checkpoints(folder / "checkpoints", 0).restore(print).arrays
    weights = {(part, name): x.tobytes() for part in arrays for name, x in arrays[part].items()}
    return weights, (folder / "metrics.csv").read_text(), summary(folder)["runs"]
