"""The librarian against a controller that never learns. Run it from the repository's root.

python experiments/module_library.py frozen
python experiments/module_library.py trainable
python experiments/module_library.py digits      # your own modules and data; needs scikit-learn
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

import jaxrl
from jaxrl.envs.tasks.module_library import Examples, TrainableLibrary
from jaxrl.networks.layers import Conv

IMAGES, RESULTS = Path("docs/images"), Path("experiments/results")


def digit_splits() -> list[Examples]:
    """1,797 images of 8 x 8: for training the modules, for the reward, and for a final test."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(images))
    return [Examples(images[rows], digits.target[rows]) for rows in np.split(order, [-600, -300])]


def ten_channel_means(x: Array) -> Array:
    return x[..., :10].mean((1, 2))


def digit_library(training: Examples, validation: Examples) -> TrainableLibrary:
    convolution = Conv(16, 3, padding="SAME", gain=1.0)
    return TrainableLibrary(
        stem=convolution,
        modules=(convolution, convolution, convolution, nn.relu),
        head=ten_channel_means,
        training=training,
        validation=validation,
        validation_size=len(validation.labels),
        batch_size=16,
    )


def compare(env: Any, out: Path, seeds: int, **settings: Any) -> list[dict[str, Any]]:
    """Trains the controller, and one that keeps choosing at random. Returns a row for each run."""
    sweep = {"learning_rate": [0.01, 0.0]}
    settings["count_idle_steps"] = True
    summary = jaxrl.runs.run("librarian", env, out, seed=100, seeds=seeds, sweep=sweep, **settings)
    return [
        {
            **run["overrides"],
            "seed": run["seed"],
            "return": round(run["eval"]["return"], 4),
            "greedy": run["outcome"],
        }
        for run in summary["runs"]
    ]


def digits(out: Path, seeds: int) -> list[dict[str, Any]]:
    training, validation, test = digit_splits()
    env = digit_library(training, validation)
    rows = compare(env, out, seeds, steps=2700, num_envs=1, eval_episodes=16, log_every=90)
    unseen = digit_library(training, test)
    for number, row in enumerate(rows):
        agent, state = jaxrl.load(out, run=number, env=env)
        scores = jaxrl.evaluate(agent, state, unseen, jax.random.key(0), 16)
        row["test_return"] = round(float(scores["return"].mean()), 4)
    return rows


def main(task: str, out: Path, seeds: int) -> None:
    rows = digits(out, seeds) if task == "digits" else compare(f"ModuleLibrary-{task}", out, seeds)
    jaxrl.runs.plot(out, IMAGES / f"module-library-{task}.png")
    table = RESULTS / f"module-library-{task}.csv"
    with open(table, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(table.read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The librarian against random choices.")
    parser.add_argument("task", choices=("frozen", "trainable", "digits"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="The run folder; by default under runs/.")
    arguments = parser.parse_args()
    folder = arguments.out or Path("runs", f"module-library-{arguments.task}")
    main(arguments.task, folder, arguments.seeds)
