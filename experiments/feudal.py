"""Trains feudal against LSTM agents of equal size, and tests whether its goals matter.

    python experiments/feudal.py [--envs KeyDoor TMaze MemoryChain-bsuite] [--methods feudal lstm]

Only the seeds that experiments/results/feudal.csv lacks are trained.
"""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
from jax import Array
from tables import IMAGES, Row
from trials import Trials

import jaxrl
from jaxrl.agents import A2C, Feudal
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.output.plotting import draw
from jaxrl.types import Agent, Env, PyTree, Spec

EPISODES = 512
ENVS = {"KeyDoor": None, "TMaze": None, "MemoryChain-bsuite": "long-chain"}  # and their presets
COSINES = {"own goals": "goal_cosine", "shuffled goals": "shuffled_goal_cosine"}
# The settings that the LSTM agents take over.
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


class BiasedLSTM(A2C):
    """Its gates start as feudal's do: -2 for writing, and 3 for forgetting, where A2C has 1."""

    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        params = super().initial_params(spec, key)
        gates = params["policy"]["core"]["Dense_0"]
        gates["bias"] += np.repeat(np.float32([-2, 2, 0, 0]), self.memory_size)
        return params


METHODS = {"feudal": Feudal, "lstm": A2C, "biased-lstm": BiasedLSTM}


def compare(name: str, options: argparse.Namespace) -> None:
    # Seeds up to 109 had a part in choosing the presets.
    trials = Trials("feudal", options.runs, ("episode_return", *COSINES.values()), first_seed=110)
    config = resolve("feudal", name, preset=ENVS[name])
    feudal, env = config.make_agent({}), config.make_env({})
    run = {"steps": config.run.steps, "env_options": config.env_options, "eval_episodes": EPISODES}
    for method in options.methods:
        agent = feudal if method == "feudal" else equal_lstm(METHODS[method], feudal, env)
        seeds = options.seeds or (10 if agent is feudal else 5)
        trials.fill(name, method, seeds, agent, functools.partial(figures, agent, env), **run)
    trials.report(name, METHODS, "return", "return_with_random_goals", *COSINES.values(), "weights")
    returns = {x: curves for x in METHODS if (curves := trials.curves(name, x, "episode_return"))}
    draw(returns, "episode_return", IMAGES / f"feudal-{name}.png")
    if ENVS[name] is None and (folder := trials.folder(name, "feudal")).exists():
        cosines = {label: trials.curves(name, "feudal", x) for label, x in COSINES.items()}
        draw(cosines, "goal_cosine", IMAGES / f"feudal-{name}-cosine.png")
        gif = IMAGES / f"feudal-{name}.gif"
        jaxrl.runs.record(*jaxrl.load(folder), env, jax.random.key(0), gif, max_length=100)


def equal_lstm(kind: type[A2C], feudal: Feudal, env: Env) -> A2C:
    """A2C on one torso and LSTM, whose width brings its weights closest to the feudal agent's."""
    agent = kind(**jaxrl.presets.settings("a2c", "0.2")).replace(  # the base of feudal's presets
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


def figures(agent: Agent, env: Env, folder: Path) -> Row:
    """The agent's size, and feudal's return when every goal is a random draw."""
    found: Row = {"weights": weights(agent, env)}
    if isinstance(agent, Feudal):
        aimless, state = agent.replace(goal_exploration=1.0), jaxrl.load(folder)[1]
        scores = jaxrl.evaluate(aimless, state, env, jax.random.key(0), EPISODES)
        found["return_with_random_goals"] = scores["return"].mean()
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=list(ENVS), default=list(ENVS))
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--seeds", type=int, help="by default 10 for feudal, and 5 for the others")
    parser.add_argument("--runs", type=Path, default=Path("runs/feudal"))
    arguments = parser.parse_args()
    for each in arguments.envs:
        compare(each, arguments)
