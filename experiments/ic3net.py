"""Compares IC3Net, CommNet, IC and IRIC, and shows who learns to talk.

    python experiments/ic3net.py methods [--envs TrafficJunction-medium] [--methods ic3net iric]
    python experiments/ic3net.py gate

Only the seeds that experiments/results/ic3net.csv lacks are trained.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from jax import Array
from tables import IMAGES, Row
from trials import Trials

import jaxrl
from jaxrl.runs.output.plotting import draw
from jaxrl.types import Agent, Env, PyTree, TimeStep, TrainState

PAPERS = {"ic3net": None, "commnet": "commnet", "ic": "ic", "iric": "iric"}  # and their presets
METHODS = PAPERS | {"fresh-cars": "fresh-cars"}
FIGURES = {"PredatorPrey": "length", "TrafficJunction": "success"}
TALKERS = {"predators": "talk_rate", "prey": "enemy_talk_rate"}
# Whether the agent is the prey, and whether it has met the other side.
PHASES = {
    "searching_predator": (False, False),
    "arrived_predator": (False, True),
    "free_prey": (True, False),
    "found_prey": (True, True),
}
EPISODES = 2048


def methods(options: argparse.Namespace) -> None:
    for env in options.envs:
        figure = FIGURES[env.partition("-")[0]]
        trials = Trials("ic3net", options.runs, (metric := f"episode_{figure}",))
        for method in options.methods:
            trials.fill(env, method, options.seeds or 3, "ic3net", preset=METHODS[method])
        trials.report(env, METHODS, figure)
        curves = {x: trials.curves(env, x, metric) for x in METHODS if trials.rows(env, x)}
        if all(curves.values()):  # the easy levels' rows came without their curves
            draw(curves, metric, IMAGES / f"ic3net-{env}.png")


def gate(options: argparse.Namespace) -> None:
    """The prey talks too. In the control it has to, as everyone's gate is held open."""
    env = "PredatorPrey-easy"
    trials = Trials("ic3net", options.runs, ("episode_length", *TALKERS.values()))
    gates = {"learned gates": "learned", "open gates": "open"}
    for method, kind in gates.items():
        seeds = options.seeds or (5 if kind == "learned" else 3)
        trials.fill(env, method, seeds, "ic3net", phases, preset="gate", gate=kind)
    trials.report(env, gates, "length", *TALKERS.values(), *PHASES, "cpu_seconds")
    rates = {who: trials.curves(env, "learned gates", metric) for who, metric in TALKERS.items()}
    draw(rates, "talk_rate", IMAGES / "ic3net-gate.png")


def phases(folder: Path) -> Row:
    """How often the trained agents open their gates, before and after a predator's arrival."""
    keys = jax.random.split(jax.random.key(0), EPISODES)
    played = jax.jit(jax.vmap(episode, (None, None, None, 0)))
    rows, gates = jax.device_get(played(*jaxrl.load(folder), jaxrl.runs.load_env(folder), keys))
    playing = (rows.last.cumsum(1) == 0)[..., None]
    met = rows.obs["counts"][..., 0, :].all(-1)  # the prey and a predator are on the agent's cell
    is_prey = np.arange(gates.shape[-1]) == gates.shape[-1] - 1
    return {
        name: gates[playing & (is_prey == prey) & (met == meeting)].mean()
        for name, (prey, meeting) in PHASES.items()
    }


def episode(agent: Agent, state: TrainState, env: Env, key: Array) -> tuple[TimeStep, Array]:
    """The rows up to the step limit, and the gates chosen on them."""

    def step(carry: PyTree, key: Array) -> PyTree:
        (world, row), memory = carry
        noise = agent.noise(env.spec, key)
        action, memory, extras = agent.act(state.agent, memory, row, noise, False)
        return (env.step(world, action, key, 1.0), memory), (row, extras["gate"])

    keys = jax.random.split(key, env.spec.horizon + 1)
    return jax.lax.scan(step, (env.reset(keys[0], 1.0), agent.initial_memory(env.spec)), keys[1:])[
        1
    ]


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (methods, gate)}
    levels = [f"{task}-{level}" for level in ("easy", "medium", "hard") for task in FIGURES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", nargs="?", choices=experiments, default="methods")
    parser.add_argument("--envs", nargs="+", choices=levels, default=levels[:2])
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(PAPERS))
    parser.add_argument("--seeds", type=int, help="by default 3, and 5 for the learned gates")
    parser.add_argument("--runs", type=Path, default=Path("runs/ic3net"))
    arguments = parser.parse_args()
    experiments[arguments.experiment](arguments)
