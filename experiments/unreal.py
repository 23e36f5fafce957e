"""Trains unreal on WordRoom with and without auxiliary tasks, and tests what it understood.

python experiments/unreal.py [--variants two-auxiliary two-plain ...] [--seeds K] [--steps N]

It replaces the chosen variants' rows in experiments/results/unreal*.csv, and redraws the pictures
in docs/images. A variant that has a run folder already is resumed.
"""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tyro
from films import film
from tables import IMAGES, RESULTS, Row, replace_rows

import jaxrl
from jaxrl.runs.logs import read_metrics
from jaxrl.runs.plotting import draw
from jaxrl.types import Agent, TrainState

FIRST_SEED, EPISODES, FILMED = 100, 1024, 5

Variant = Literal["two-auxiliary", "two-plain", "four-auxiliary", "four-plain"]
TESTS: dict[str, dict[str, Any]] = {
    "train": {},
    "held-out": {"split": "held-out"},
    "swapped": {"swap_instruction": True},
}


@dataclasses.dataclass
class Options:
    variants: tuple[Variant, ...] = ("two-auxiliary", "two-plain", "four-auxiliary", "four-plain")
    """The number of objects, and whether the auxiliary tasks are on."""
    seeds: int = 3
    steps: int | None = None
    """By default the preset's."""
    runs: Path = Path("runs/unreal")
    """Where the run folders go."""


def main(options: Options) -> None:
    for variant in options.variants:
        folder, objects = options.runs / variant, 2 if variant.startswith("two") else 4
        summary = train(variant, objects, folder, options)
        scores = []
        for number, run in enumerate(summary["runs"]):
            agent, state = jaxrl.load(folder, run=number)
            place = {"variant": variant, "seed": run["seed"], "env_steps": run["env_steps"]}
            scores += [place | score(agent, state, objects, test) for test in TESTS]
            if (variant, number) == ("two-auxiliary", 0):
                unheard = jaxrl.make_env("WordRoom", split="held-out")
                film(agent, state, unheard, FILMED, IMAGES / "unreal.gif")
        for row in scores:
            print(row)
        replace_rows(RESULTS / "unreal.csv", scores, ["variant"])
        points = [
            {"variant": variant, "run": row["run"], "env_steps": row["env_steps"]}
            | {"success": round(float(row["episode_success"]), 4)}
            for row in read_metrics(folder / "metrics.csv")[1]
        ]
        plot(replace_rows(RESULTS / "unreal_curves.csv", points, ["variant"]))


def train(variant: Variant, objects: int, folder: Path, options: Options) -> dict[str, Any]:
    if folder.exists():
        return jaxrl.runs.resume(folder, steps=options.steps)
    settings: dict[str, Any] = {"tasks": []} if variant.endswith("plain") else {}
    if options.steps is not None:
        settings["steps"] = options.steps
    return jaxrl.runs.run(
        "unreal",
        "WordRoom",
        folder,
        seed=FIRST_SEED,
        seeds=options.seeds,
        wave_size=1,
        log_every=50_000,
        checkpoint_every=1_000_000,
        env_options={"objects": objects},
        **settings,
    )


def score(agent: Agent, state: TrainState, objects: int, test: str) -> Row:
    env = jaxrl.make_env("WordRoom", objects=objects, **TESTS[test])
    scores = jaxrl.evaluate(agent, state, env, jax.random.key(0), EPISODES)
    success, touched = (float(np.mean(scores[name])) for name in ("success", "touched"))
    right = success / touched if touched else np.nan
    figures = {"success": success, "touched": touched, "right_touches": right}
    return {"test": test} | {name: round(value, 4) for name, value in figures.items()}


def plot(points: list[Row]) -> None:
    curves: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in points:
        curves[row["variant"]][row["run"]].append((row["env_steps"], row["success"]))
    groups = {name: [np.array(c, float) for c in runs.values()] for name, runs in curves.items()}
    draw(groups, "success", IMAGES / "unreal.png")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
