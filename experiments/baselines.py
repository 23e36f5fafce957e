"""The scores of IMPALA and PQN on MinAtar, with their presets.

    python experiments/baselines.py [--methods pqn] [--envs Asterix-MinAtar] [--seeds 3]

Only the seeds that experiments/results/baselines.csv lacks are trained.
"""

import argparse
import json
from pathlib import Path

from tables import Row
from trials import Trials

METHODS = {
    "impala": {"agent": "impala"},
    "impala-overlap": {"agent": "impala", "overlap": True},
    "pqn": {"agent": "pqn"},
}
GAMES = ("Asterix", "SpaceInvaders", "Breakout", "Freeway")
SEEDS = {
    ("impala", "Breakout-MinAtar"): 5,
    ("impala-overlap", "Breakout-MinAtar"): 5,
    **{("pqn", f"{game}-MinAtar"): 1 for game in GAMES},
}


def greedy(folder: Path) -> Row:
    [run] = json.loads((folder / "summary.json").read_text())["runs"]
    return {"greedy": run["eval_greedy"]["return"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--envs", nargs="+", choices=sorted({env for _, env in SEEDS}))
    parser.add_argument("--seeds", type=int, help="by default 5 for IMPALA, and 1 for PQN")
    parser.add_argument("--runs", type=Path, default=Path("runs/baselines"))
    options = parser.parse_args()
    trials = Trials("baselines", options.runs)
    for (method, env), seeds in SEEDS.items():
        if method in options.methods and env in (options.envs or [env]):
            trials.fill(
                env, method, options.seeds or seeds, extra=greedy, devices=1, **METHODS[method]
            )
            trials.report(env, [method], "return", "greedy", "cpu_seconds")
