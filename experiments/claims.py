"""Runs a study from experiments/studies, and stores its results and its learning curves.

    python experiments/claims.py feudal
    python experiments/claims.py librarian    # needs scikit-learn

A study that was begun in the folder goes on from there. Some studies end with a further test of
the trained agents, which is the function of the same name below.
"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import controls
import jax
import numpy as np
from imagination import draw_imagination
from tables import IMAGES, RESULTS

import jaxrl
from jaxrl.runs.output.aggregates import improvement, interquartile_mean
from jaxrl.runs.output.curves import Curve, find_column, seed_curves
from jaxrl.runs.output.plotting import Line, draw_lines
from jaxrl.runs.store.results import read_results

STUDIES, SEEDS = Path(__file__).parent / "studies", 5
TRUSTED = ("controls:LSTM", "controls:RandomSearch", "controls:digits")
MARK = 0.8  # the success rate to which the steps are counted


def feudal(out: Path) -> None:
    """Whether the goals matter: the return when each is a random draw."""
    for folder in finals(out, 0):
        env = jaxrl.runs.load_env(folder)
        runs = ((agent.replace(goal_exploration=1.0), state) for agent, state in seeds(folder))
        show(f"{folder.name} with random goals", [means(*run, env)["return"] for run in runs])


def librarian(out: Path) -> None:
    """The accuracy of each search's final network on the digits that no search has seen."""
    unseen, found = controls.digits(test=True), []
    for folder, name in zip(finals(out), ("librarian", "controls:RandomSearch"), strict=True):
        runs = seeds(folder, agent=name, env="controls:digits")
        found.append([means(*run, unseen, 8, greedy=True)["return"] for run in runs])
        show(f"{name} on the test digits", found[-1])
    print("The probability that the librarian is better:", improvement(found[:1], found[1:]))


def auxiliary(out: Path) -> None:
    """How soon each method learns, and what it understood of the instructions."""
    held_out = jaxrl.make_env("WordRoom", objects=4, split="held-out")
    swapped = jaxrl.make_env("WordRoom", objects=4, swap_instruction=True)
    for folder in finals(out):
        name, runs = folder.parent.name, list(seeds(folder))
        reached = [x[x[:, 1] >= MARK, 0].min(initial=np.inf) for x in curves(folder, "success")]
        print(f"{name}, steps to {MARK}: median {np.median(reached):,.0f} of {np.array(reached)}")
        show(f"{name} on held-out pairs", [means(*run, held_out)["success"] for run in runs])
        found = [means(*run, swapped) for run in runs]
        show(f"{name}, right touches when swapped", [x["success"] / x["touched"] for x in found])


def i2a(out: Path) -> None:
    """How well the model predicts at the end of training, and a picture of what it imagines."""
    for folder in finals(out, 0):
        for sprite in ("player", "copy_player", "ghost", "copy_ghost"):
            found = [x[-3:, 1].mean() for x in curves(folder, f"{sprite}_accuracy")]
            show(f"{folder.name}, {sprite}", found)
    draw_imagination(*jaxrl.load(folder, run=0), jaxrl.runs.load_env(folder))


def gate(out: Path) -> None:
    """How often the predators and the prey talk."""
    [folder], columns = finals(out), {"Predators": "talk_rate", "Prey": "enemy_talk_rate"}
    lines = [Line("", who, {}, curves(folder, column)) for who, column in columns.items()]
    for line in lines:
        show(f"{line.name} talk", [curve[-1, 1] for curve in line.curves])
    draw_lines(lines, "share of steps with an open gate", IMAGES / "gate.png", as_intervals=True)


def finals(out: Path, method: int | str = "*") -> list[Path]:
    return sorted(out.glob(f"final/{method}-*/*"))


def seeds(folder: Path, **code: str) -> Iterator[tuple[Any, Any]]:
    return (jaxrl.load(folder, run=run, **code) for run in range(SEEDS))


def curves(folder: Path, metric: str) -> list[Curve]:
    results = read_results(folder, print)
    return seed_curves(results.runs, find_column(results, metric))


def means(agent: Any, state: Any, env: Any, episodes: int = 512, greedy: bool = False) -> dict:
    scores = jaxrl.evaluate(agent, state, env, jax.random.key(0), episodes, greedy=greedy)
    return {name: float(x.mean()) for name, x in scores.items()}


def show(title: str, scores: list[float]) -> None:
    value, low, high = interquartile_mean([scores])
    print(f"{title}: IQM {value:.3f} [{low:.3f}, {high:.3f}] of {np.round(scores, 3)}")


if __name__ == "__main__":
    tests = {each.__name__: each for each in (feudal, librarian, auxiliary, i2a, gate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=sorted(file.stem for file in STUDIES.glob("*.toml")))
    parser.add_argument("--runs", type=Path, default=Path("runs/claims"))
    options = parser.parse_args()
    out = options.runs / options.name
    jaxrl.runs.study(STUDIES / f"{options.name}.toml", out, trusted=TRUSTED)
    shutil.copy(out / "results.json", RESULTS / f"{options.name}.json")
    if any(out.glob("tuning/*/*/batch-*")):
        shutil.copy(out / "trials.csv", RESULTS / f"{options.name}_trials.csv")
    shutil.copy(out / "curves.png", IMAGES / f"{options.name}.png")
    if options.name in tests:
        tests[options.name](out)
