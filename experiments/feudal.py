"""Trains feudal against an LSTM agent of equal size, and tests whether its goals matter.

python experiments/feudal.py [--envs KeyDoor TMaze] [--seeds K] [--steps N] [--runs DIR]

It writes experiments/results/feudal*.csv and the pictures in docs/images. A run folder that exists
already is reused, and resumed if it was interrupted.
"""

import csv
import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from tables import IMAGES, RESULTS

import jaxrl
from jaxrl.agents import A2C, Feudal
from jaxrl.runs.config import resolve
from jaxrl.runs.logs import read_metrics
from jaxrl.runs.plotting import draw
from jaxrl.types import Agent, Env

FIRST_SEED, EPISODES, LOG_EVERY = 100, 512, 50_000
COSINES = {"own goals": "goal_cosine", "shuffled goals": "shuffled_goal_cosine"}
# The settings that the LSTM agent takes over.
IN_COMMON = (
    "learning_rate",
    "anneal_learning_rate",
    "num_envs",
    "rollout_length",
    "gamma",
    "gae_lambda",
    "entropy_weight",
    "anneal_entropy",
    "hidden_sizes",
)
Row = dict[str, Any]


@dataclasses.dataclass
class Options:
    envs: tuple[str, ...] = ("KeyDoor", "TMaze")
    seeds: int = 5
    steps: int | None = None
    """By default the preset's."""
    runs: Path = Path("runs/feudal")
    """Where the run folders go."""


def main(options: Options) -> None:
    scores, points = [], []
    for name in options.envs:
        config = resolve("feudal", name)
        feudal, env = config.make_agent({}), config.make_env({})
        curves: dict[str, list[list[Row]]] = {}
        for label, agent in {"feudal": feudal, "lstm": equal_lstm(feudal, env)}.items():
            folder, place = options.runs / f"{name}-{label}", {"env": name, "agent": label}
            runs = train(agent, name, folder, options.steps or config.run.steps, options.seeds)
            curves[label] = [curve(folder, number) for number in range(len(runs))]
            for number, (run, rows) in enumerate(zip(runs, curves[label], strict=True)):
                score = {"weights": weights(agent, env), **run["eval"]}
                if agent is feudal:
                    score |= {metric: rows[-1][metric] for metric in COSINES.values()}
                    score["return_with_random_goals"] = without_manager(folder, number, env)
                scores.append(place | {"seed": run["seed"]} | score)
                points += [place | {"seed": run["seed"]} | row for row in rows]
                print(scores[-1])
        returns = {label: column(each, "episode_return") for label, each in curves.items()}
        draw(returns, "episode_return", IMAGES / f"feudal-{name}.png")
        cosines = {label: column(curves["feudal"], metric) for label, metric in COSINES.items()}
        draw(cosines, "goal_cosine", IMAGES / f"feudal-{name}-cosine.png")
        trained = jaxrl.load(options.runs / f"{name}-feudal")
        if name in Options.envs:
            gif = IMAGES / f"feudal-{name}.gif"
            jaxrl.runs.record(*trained, env, jax.random.key(0), gif, max_length=100)
    store(RESULTS / "feudal.csv", scores)
    store(RESULTS / "feudal_curves.csv", points)


def equal_lstm(feudal: Feudal, env: Env) -> A2C:
    """A2C on one torso and LSTM, whose width brings its weights closest to the feudal agent's."""
    agent = A2C(
        memory="lstm",
        shared_network=True,
        activation="relu",
        standardize_advantages=False,
        value_weight=feudal.worker_value_weight / 2,  # A2C does not halve the squared error
        **{name: getattr(feudal, name) for name in IN_COMMON},
    )
    widths = [1, 2, 3]  # the count is quadratic in the width
    counts = np.polyfit(widths, [weights(agent.replace(memory_size=w), env) for w in widths], 2)
    return agent.replace(memory_size=round(max((np.poly1d(counts) - weights(feudal, env)).roots)))


def weights(agent: Agent, env: Env) -> int:
    state = jax.eval_shape(lambda: agent.init(env.spec, jax.random.key(0)))
    return sum(x.size for x in jax.tree.leaves(state.shared["model"].params))


def train(agent: Agent, env: str, folder: Path, steps: int, seeds: int) -> list[Row]:
    if not folder.exists():
        settings = {"steps": steps, "log_every": LOG_EVERY, "eval_episodes": EPISODES}
        return jaxrl.runs.run(agent, env, folder, seed=FIRST_SEED, seeds=seeds, **settings)["runs"]
    runs = json.loads((folder / "summary.json").read_text())["runs"]
    if any(run["status"] == "interrupted" for run in runs):
        return jaxrl.runs.resume(folder)["runs"]
    return runs


def without_manager(folder: Path, number: int, env: Env) -> float:
    """The return when every goal is a random draw."""
    agent, state = jaxrl.load(folder, run=number)
    agent = agent.replace(goal_exploration=1.0)
    return float(jaxrl.evaluate(agent, state, env, jax.random.key(0), EPISODES)["return"].mean())


def curve(folder: Path, number: int) -> list[Row]:
    names = ("episode_return", *COSINES.values())
    return [
        {"env_steps": int(row["env_steps"])} | {n: float(row[n]) for n in names if row.get(n)}
        for row in read_metrics(folder / "metrics.csv")[1]
        if int(row["run"]) == number
    ]


def column(curves: list[list[Row]], metric: str) -> list[np.ndarray]:
    return [np.array([(r["env_steps"], r[metric]) for r in rows if metric in r]) for rows in curves]


def store(path: Path, rows: list[Row]) -> None:
    with path.open("w") as file:
        names = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(file, names, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
