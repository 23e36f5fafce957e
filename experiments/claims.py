"""Runs a study from experiments/studies, and stores its results and its learning curves.

    python experiments/claims.py feudal
    python experiments/claims.py librarian    # needs scikit-learn

A study that was begun in the folder goes on from there.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import controls
import jax
import numpy as np
from tables import IMAGES, RESULTS

import jaxrl
from jaxrl.runs.output.aggregates import improvement, interquartile_mean

STUDIES, SEEDS = Path(__file__).parent / "studies", 5
TRUSTED = ("controls:LSTM", "controls:RandomSearch", "controls:digits")


def feudal(out: Path) -> None:
    """Whether the goals matter: the return when each is a random draw."""
    for folder in sorted(out.glob("final/0-*/*")):
        env, found = jaxrl.runs.load_env(folder), []
        for run in range(SEEDS):
            agent, state = jaxrl.load(folder, run=run)
            found.append(mean_return(agent.replace(goal_exploration=1.0), state, env, 512))
        show(f"{folder.name} with random goals", found)


def librarian(out: Path) -> None:
    """The accuracy of each search's final network on the digits that no search has seen."""
    unseen, found = controls.digits(test=True), []
    names = ("librarian", "controls:RandomSearch")
    for folder, name in zip(sorted(out.glob("final/*/*")), names, strict=True):
        runs = (jaxrl.load(folder, run=n, agent=name, env="controls:digits") for n in range(SEEDS))
        found.append([mean_return(*run, unseen, 8, greedy=True) for run in runs])
        show(f"{name} on the test digits", found[-1])
    print("The probability that the librarian is better:", improvement(found[:1], found[1:]))


def mean_return(agent: Any, state: Any, env: Any, episodes: int, greedy: bool = False) -> float:
    scores = jaxrl.evaluate(agent, state, env, jax.random.key(0), episodes, greedy=greedy)
    return float(scores["return"].mean())


def show(title: str, scores: list[float]) -> None:
    value, low, high = interquartile_mean([scores])
    print(f"{title}: IQM {value:.3f} [{low:.3f}, {high:.3f}] of {np.round(scores, 3)}")


if __name__ == "__main__":
    checks = {each.__name__: each for each in (feudal, librarian)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=checks)
    parser.add_argument("--runs", type=Path, default=Path("runs/claims"))
    options = parser.parse_args()
    out = options.runs / options.name
    jaxrl.runs.study(STUDIES / f"{options.name}.toml", out, trusted=TRUSTED)
    shutil.copy(out / "results.json", RESULTS / f"{options.name}.json")
    shutil.copy(out / "trials.csv", RESULTS / f"{options.name}_trials.csv")
    shutil.copy(out / "curves.png", IMAGES / f"{options.name}.png")
    checks[options.name](out)
