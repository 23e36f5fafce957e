"""Trains unreal and its controls on WordRoom and BabyAI, and tests what they understood.

It trains only the variants and seeds that experiments/results/unreal.csv lacks, and resumes a run
that was stopped. Then it prints the figures of docs/agents/unreal.md and redraws its pictures.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tyro
from films import film
from tables import IMAGES, Row
from trials import FIRST_SEED, Trials

import jaxrl
from jaxrl.runs.output.plotting import draw

EPISODES, FILMED = 1024, 5
ROOM, BABYAI = "WordRoom", "envpool:BabyAI-GoToLocal-v0"
RUN = {"devices": 1, "log_every": 20_000, "eval_episodes": EPISODES, "tensorboard": False}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "two": (ROOM, {}),
    "two-plain": (ROOM, {"tasks": []}),
    "four": (ROOM, {"preset": "four"}),
    "four-plain": (ROOM, {"preset": "four", "tasks": []}),
    "four-oracle": (ROOM, {"preset": "four", "reader": "one-hot"}),
    "babyai": (BABYAI, {}),
    "babyai-blind": (BABYAI, {"reader": "none"}),
    "babyai-plain": (BABYAI, {"tasks": []}),
}
PICTURES = {ROOM: "unreal.png", BABYAI: "unreal-babyai.png"}


@dataclasses.dataclass
class Options:
    variants: tuple[Literal[tuple(VARIANTS)], ...] = tuple(VARIANTS)  # type: ignore[valid-type]
    seeds: int = 3
    """How many each variant should have. 0 only reports."""
    runs: Path = Path("runs/unreal")
    """Where the run folders go."""


def main(options: Options) -> None:
    trials = Trials("unreal", options.runs, ("episode_success",))
    for variant in options.variants:
        env, settings = VARIANTS[variant]
        tests = functools.partial(understanding, variant)
        trials.fill(env, variant, options.seeds, "unreal", tests, **RUN, **settings)
    for env, picture in PICTURES.items():
        variants = [name for name in VARIANTS if trials.rows(env, name)]
        trials.report(env, variants, "success", "return", "held_out", "swapped", "cpu_seconds")
        if curves := {name: trials.curves(env, name, "episode_success") for name in variants}:
            draw(curves, "success", IMAGES / picture)


def understanding(variant: str, folder: Path) -> Row:
    """The success on pairs that training never showed, and the share of touches that are right
    when the instruction is another episode's."""
    if VARIANTS[variant][0] != ROOM:
        return {}
    agent, state = jaxrl.load(folder)
    room = functools.partial(jaxrl.make_env, ROOM, objects=4 if "four" in variant else 2)
    held_out, swapped = (
        jaxrl.evaluate(agent, state, env, jax.random.key(0), EPISODES)
        for env in (room(split="held-out"), room(swap_instruction=True))
    )
    if (variant, folder.name) == ("four", str(FIRST_SEED)):
        film(agent, state, room(split="held-out"), FILMED, IMAGES / "unreal.gif")
    right = np.sum(swapped["success"]) / np.sum(swapped["touched"])
    return {"held_out": np.mean(held_out["success"]), "swapped": right}


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
