"""Curiosity against its controls. Run it from the repository's root.

python experiments/curiosity.py grid       # against no bonus and a constant one; visited cells
python experiments/curiosity.py noise      # learned against identity features, under noise
python experiments/curiosity.py cartpole   # with no reward from the environment
python experiments/curiosity.py deep-sea   # against no bonus, on bsuite's test of exploration
python experiments/curiosity.py doom       # ground covered from pixels, with no reward

The last two train only the seeds that experiments/results/curiosity.csv lacks.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from trials import FIRST_SEED, Trials

import jaxrl
from jaxrl.envs.wrappers import Play, StatefulWrapper
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.output.figures import save_figure
from jaxrl.runs.output.plotting import draw
from jaxrl.types import Agent, Env, Persistent, PyTree, TrainState

IMAGES, RESULTS = Path("docs/images"), Path("experiments/results")
RUNS, SIDE, POINTS = Path("runs/curiosity"), 12, 40


class Watched(StatefulWrapper):
    """SparseGrid with a count of the visits to each cell, and a constant bonus on each step."""

    bonus: float = 0.0

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        state, row = self.env.reset(key, progress)
        return (state, Persistent(jnp.zeros(SIDE**2))), row.replace(stats={"reward": row.reward})

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        inner, row = self.env.step(state[0], action, key, progress)
        row = row.replace(reward=row.reward + self.bonus, stats={"reward": row.reward})
        return (inner, Persistent(state[1].value + row.obs)), row


def compare(
    name: str, contestants: dict[str, tuple[Agent, Env]], steps: int, seeds: int
) -> dict[str, list[TrainState]]:
    """Trains each on every seed, and writes the curves and the final evaluations."""
    curves, states, rows = {}, {}, [("variant", "seed", "return")]
    for label, (agent, env) in contestants.items():
        for seed in range(FIRST_SEED, FIRST_SEED + seeds):
            state, metrics = jaxrl.train(agent, env, jax.random.key(seed), steps)
            scores = jaxrl.evaluate(agent, state, env, jax.random.key(seed))
            rows.append((label, str(seed), f"{scores['return'].mean():.4g}"))
            print(*rows[-1], flush=True)
            states.setdefault(label, []).append(state)
            curves.setdefault(label, []).append(curve(jax.device_get(metrics)))
    draw(curves, "episode_return", IMAGES / f"curiosity-{name}.png")
    with open(RESULTS / f"curiosity-{name}.csv", "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    return states


def curve(metrics: dict[str, np.ndarray]) -> np.ndarray:
    """[POINTS, 2]: steps, and the mean return of the episodes that ended since the last point."""
    steps, counts = metrics["env_steps"], metrics["episodes"]
    totals = np.nan_to_num(metrics["episode_return"]) * counts
    parts = np.array_split(np.arange(len(steps)), POINTS)
    return np.array([(steps[p[-1]], totals[p].sum() / counts[p].sum()) for p in parts])


def tuned(agent: str, env: str, preset: str | None = None, **flags: Any) -> tuple[Agent, int]:
    """The agent and the steps that `jaxrl train` would use."""
    config = resolve(agent, env, preset=preset, flags=flags)
    return config.make_agent({}), config.run.steps


def grid(seeds: int) -> None:
    curious, steps = tuned("ppo", "SparseGrid", curiosity=True)
    plain, env = curious.agent, jaxrl.make_env("SparseGrid")
    contestants = {
        "curiosity": (curious, Watched(env)),
        "no bonus": (plain, Watched(env)),
        "constant bonus": (plain, Watched(env, bonus=0.001)),
    }
    states = compare("grid", contestants, steps, seeds)
    figure = Figure(figsize=(9, 3), dpi=110, layout="constrained")
    for axes, (label, runs) in zip(figure.subplots(1, 3), states.items(), strict=True):
        # The loop keeps the mean count over the environments, in each of them.
        visits = np.array([state.actors.env_state[1].value.sum(0) for state in runs])
        print(label, "visited", (visits > 0).sum(1), "cells")
        image = axes.imshow(visits[0].reshape(SIDE, SIDE), norm=LogNorm(1, steps / 10))
        axes.set(title=label, xticks=[], yticks=[])
    figure.colorbar(image, label="visits in training")
    save_figure(figure, IMAGES / "curiosity-visits.png")


def noise(seeds: int) -> None:
    curious, steps = tuned("ppo", "SparseGrid", curiosity=True)
    env = jaxrl.make_env("SparseGrid", noise=16)
    contestants = {
        "learned features": (curious, env),
        "identity features": (curious.replace(encoder="identity"), env),
    }
    compare("noise", contestants, steps, seeds)


def cartpole(seeds: int) -> None:
    curious, steps = tuned("a2c", "CartPole-v1", "a3c", curiosity=True, curiosity_reward_weight=0)
    plain, env = tuned("a2c", "CartPole-v1", "a3c")[0], jaxrl.make_env("CartPole-v1")
    # CartPole pays 1 on every step, so its own reward is the constant bonus.
    contestants = {"curiosity alone": (curious, env), "constant reward": (plain, env)}
    compare("cartpole", contestants, steps, seeds)


def against(name: str, env: str, seeds: int, methods: dict[str, dict], **shared: Any) -> None:
    """PPO under each method's settings, as rows of the table."""
    trials = Trials("curiosity", RUNS)
    for method, settings in methods.items():
        trials.fill(env, method, seeds, "ppo", **shared | settings)
    trials.report(env, methods, "return", "turning", "cpu_seconds")
    curves = {method: trials.curves(env, method, "episode_return") for method in methods}
    curves.pop("random", None)  # too short to draw
    draw(curves, "episode_return", IMAGES / f"curiosity-{name}.png")


def deep_sea(seeds: int) -> None:
    methods = {"curiosity": {"curiosity": True}, "no bonus": {}}
    against("deep-sea", "DeepSea-bsuite", seeds, methods, env_options={"size": 20})


def doom(seeds: int) -> None:
    """A policy starts almost uniform. With a rate of 0 it stays so, and with no reward it drifts.
    The oracle is paid for new ground, which shows what the learner can do in these steps."""
    module = {"reward_weight": 0, "bonus_weight": 0.05, "normalize_bonus": True, "epochs": 1}
    # At the default weight the forward loss shrinks the features to a constant.
    module |= {"forward_weight": 0.02, "module_learning_rate": 1e-3, "minibatches": 16}
    methods = {
        "curiosity alone": {"curiosity": True} | {f"curiosity_{k}": x for k, x in module.items()},
        "random": {"learning_rate": 0, "steps": 16_384},
        "no reward": {"reward_scale": 0},
        "oracle": {"normalize_rewards": True},
    }
    shared = {"steps": 120_000, "num_envs": 8, "rollout_length": 64, "epochs": 2, "gamma": 0.95}
    shared |= {"shared_network": True, "torso": "a3c", "normalize_observations": True}
    shared |= {"preset": "0.2"}  # the settings above were tuned from these
    against("doom", "doom:Maze", seeds, methods, **shared, eval_episodes=32, log_every=4096)


if __name__ == "__main__":
    experiments = {
        each.__name__.replace("_", "-"): each for each in (grid, noise, cartpole, deep_sea, doom)
    }
    parser = argparse.ArgumentParser(description="Curiosity against its controls.")
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    experiments[arguments.experiment](arguments.seeds)
