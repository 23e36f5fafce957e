"""Seconds from starting Python to a score: `jaxrl train ppo` as it comes, beside rejax.

    python experiments/peers/to_score.py [--only CartPole-v1 ...] [--out FILE.csv]

A run has the score once 32 sampled episodes average it, which is tested after every stride. Nothing
is cached. Run it on an otherwise idle machine.
"""

import argparse
import csv
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from compare import FAIR, HERE, HOME, rejax_python, report

from jaxrl.runs.config.layers import resolve

EPISODES, FIRST_SEED = 32, 5000
# By our names. All have lambda 0.95 and clip 0.2; what is not given is rejax's default.
_CLASSIC = {"num_envs": 5, "rollout_length": 100, "epochs": 5, "minibatches": 5}
_CLASSIC |= {"learning_rate": 7.5e-4, "max_grad_norm": 0.5, "activation": "tanh"}
_PENDULUM = {"num_envs": 100, "rollout_length": 100, "epochs": 10, "minibatches": 10}
_PENDULUM |= {"learning_rate": 1e-3, "gamma": 0.995, "entropy_weight": 0.0, "max_grad_norm": 10}
_MINATAR = {
    "its own": {"num_envs": 32, "rollout_length": 32, "epochs": 4, "minibatches": 4}
    | {"learning_rate": 2.57e-4, "gamma": 0.995},
    "PureJaxRL's": {"num_envs": 64, "rollout_length": 128, "epochs": 4, "minibatches": 8}
    | {"learning_rate": 5e-3, "anneal_learning_rate": True, "steps": 10_000_000}
    | {"max_grad_norm": 0.5, "activation": "relu"},
}


class Task(NamedTuple):
    score: float
    stride: int
    published: dict[str, dict]


TASKS = {
    "CartPole-v1": Task(475, 10_000, {"its own": _CLASSIC}),
    "Acrobot-v1": Task(-90, 10_000, {"its own": _CLASSIC | {"normalize_observations": True}}),
    "Pendulum-v1": Task(-200, 10_000, {"its own": _PENDULUM | {"normalize_observations": True}}),
    "Breakout-MinAtar": Task(40, 100_000, _MINATAR),
    "SpaceInvaders-MinAtar": Task(130, 100_000, _MINATAR),
}


def timed(command: list[str], folder: Path, score: float, limit: float) -> tuple[float, float]:
    """The seconds and steps until the folder's metrics.csv shows the score; inf if it does not."""
    began, metrics, size = time.perf_counter(), folder / "metrics.csv", 0
    with subprocess.Popen(command, env=os.environ | FAIR, stdout=subprocess.DEVNULL) as process:
        try:
            while (seconds := time.perf_counter() - began) < limit:
                status = process.poll()
                if metrics.exists() and size != (size := metrics.stat().st_size):
                    for row in csv.DictReader(metrics.read_text().split("\n")[:-1]):
                        if float(row.get("eval_return") or "nan") >= score:
                            return seconds, int(row["env_steps"])
                if status:
                    sys.exit(f"{command[1:3]} failed: see its error above.")
                if status == 0:
                    break
                time.sleep(0.05)
        finally:
            process.kill()
    return math.inf, math.inf


def seeds(
    command: list[str], task: Task, count: int, limit: float
) -> Iterator[tuple[float, float]]:
    """Stops once most have missed, since the median is then known to be past the limit."""
    missed = 0
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        if missed > count // 2:
            return
        with tempfile.TemporaryDirectory() as out:
            place = ["--seed", str(seed), "--out", out]
            result = timed([*command, *place], Path(out), task.score, limit)
        missed += math.isinf(result[0])
        yield result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="*", choices=list(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-seeds", type=int, help="fewer for rejax, whose runs take longer")
    parser.add_argument("--settings", default="", help="only those of rejax with this in the name")
    parser.add_argument("--patience", type=float, default=3.1, help="times jaxrl's median")
    parser.add_argument("--home", type=Path, default=HOME)
    parser.add_argument("--out", type=Path, help="a CSV file for the figures")
    options = parser.parse_args()
    rejax, rows = [rejax_python(options.home, cuda=False), str(HERE / "score_rejax.py")], []
    for env in options.only or TASKS:
        task, limit = TASKS[env], math.inf
        given = ["--env", env, "--eval-every", str(task.stride), "--eval-episodes", str(EPISODES)]
        field = {"jaxrl": [sys.executable, "-m", "jaxrl", "train", "ppo", *given]}
        for whose, settings in (task.published | {"our": resolve("ppo", env).values}).items():
            if options.settings in whose:
                command = [*rejax, *given, "--settings", json.dumps(settings)]
                field[f"rejax, {whose} settings"] = command
        for name, command in field.items():
            count = options.seeds if name == "jaxrl" else options.peer_seeds or options.seeds
            seconds, steps = zip(*seeds(command, task, count, limit), strict=True)
            unrun = [math.inf] * (count - len(seconds))
            median = statistics.median([*seconds, *unrun])
            rows.append(
                {"env": env, "score": task.score, "contestant": name}
                | {"seconds": round(median, 1), "steps": statistics.median([*steps, *unrun])}
                | {"limit": round(limit, 1), "each_seed": " ".join(f"{x:.1f}" for x in seconds)}
            )
            report(rows, options.out)
            if name == "jaxrl":
                limit = min(options.patience * median, 600)


if __name__ == "__main__":
    main()
