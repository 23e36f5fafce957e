"""Compares IC3Net, CommNet, IC and IRIC, and writes their table and learning curves.

    python experiments/ic3net.py [--level medium] [--tasks ...] [--methods ...] [--steps N]

Runs that are in --out already are kept, so the table can be filled in piece by piece.
"""

import argparse
import json
import statistics
from pathlib import Path

from tables import IMAGES, RESULTS, replace_rows

import jaxrl

METHODS = {"ic3net": None, "commnet": "commnet", "ic": "ic", "iric": "iric"}  # and their presets
FIGURES = {"PredatorPrey": "length", "TrafficJunction": "success"}


def train(options: argparse.Namespace) -> None:
    settings = {"seed": options.seed, "seeds": options.seeds}
    if options.steps:
        settings["steps"] = int(options.steps)
    for task in options.tasks:
        env = f"{task}-{options.level}"
        for method in options.methods:
            if (folder := options.out / env / method).exists():
                if not finished(folder):
                    jaxrl.runs.resume(folder)
            else:
                jaxrl.runs.run("ic3net", env, folder, preset=METHODS[method], **settings)


def finished(folder: Path) -> list[dict]:
    """The folder's runs, if all have finished."""
    path = folder / "summary.json"
    runs = json.loads(path.read_text())["runs"] if path.exists() else []
    return runs if all(run["status"] == "finished" for run in runs) else []


def report(out: Path, level: str) -> None:
    for task, figure in FIGURES.items():
        env = f"{task}-{level}"
        found = {method: runs for method in METHODS if (runs := finished(out / env / method))}
        for method, runs in found.items():
            values = [round(run["eval"][figure], 3) for run in runs]
            print(f"{env:24}{method:9}{figure:8} median {statistics.median(values)} of {values}")
            rows = [
                {"env": env, "method": method, "seed": run["seed"], "env_steps": run["env_steps"]}
                | {"figure": figure, "value": value}
                for run, value in zip(runs, values, strict=True)
            ]
            replace_rows(RESULTS / f"ic3net-{level}.csv", rows, ("env", "method"))
        if found:
            image = IMAGES / f"ic3net-{env}.png"
            jaxrl.runs.plot([out / env / m for m in found], image, metric=f"episode_{figure}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", choices=["easy", "medium", "hard"], default="easy")
    parser.add_argument("--tasks", nargs="+", choices=list(FIGURES), default=list(FIGURES))
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--steps", type=float, help="in place of the preset's")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/ic3net"))
    arguments = parser.parse_args()
    train(arguments)
    report(arguments.out, arguments.level)
