"""PPO on one task of each suite, and what the loop costs beside the suite's own step.

    python experiments/suites.py scores [--envs brax:inverted_pendulum] [--seeds 3]
    python experiments/suites.py overhead

Only the seeds that experiments/results/suites.csv lacks are trained.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from trials import Trials

import jaxrl
from jaxrl.envs.wrappers import random_action
from jaxrl.training.keys import unpack
from jaxrl.training.loop import collect
from jaxrl.types import Agent, AgentState, Env, PyTree, Spec, TimeStep

METHODS: dict[str, dict[str, Any]] = {
    "ppo": {"agent": "ppo"},
    "mappo": {"agent": "ppo", "critic": "central"},
    "ic3net": {"agent": "ic3net"},
    "random": {"agent": "ppo", "learning_rate": 0, "steps": 1},  # a new policy is almost uniform
}
TASKS = {
    "brax:inverted_pendulum": ("return", ["ppo"], 1),
    "playground:CartpoleBalance": ("return", ["ppo"], 3),
    "craftax:Craftax-Classic-Symbolic-v1": ("achievements", ["ppo"], 1),
    "navix:Navix-DoorKey-5x5-v0": ("success", ["ppo"], 1),
    "xminigrid:MiniGrid-DoorKey-5x5": ("success", ["ppo"], 1),
    "jumanji:Snake-v1": ("return", ["ppo"], 3),
    "jaxmarl:SMAX_3m": ("success", ["mappo"], 1),
    "jaxmarl:MPE_simple_spread_v3": ("return", list(METHODS), 1),
    "pettingzoo:simple_spread": ("return", list(METHODS), 1),
}
BUDGETS = {  # of the tasks that have no preset
    "brax:inverted_pendulum": 300_000,
    "playground:CartpoleBalance": 1_500_000,
    "navix:Navix-DoorKey-5x5-v0": 300_000,
    "xminigrid:MiniGrid-DoorKey-5x5": 300_000,
}
ENVS, STEPS, PAIRS = 64, 128, 9


def scores(name: str, options: argparse.Namespace) -> None:
    figure, methods, seeds = TASKS[name]
    trials = Trials("suites", options.runs)
    run = {"devices": 1} | (
        {"steps": BUDGETS[name], "eval_episodes": 32} if name in BUDGETS else {}
    )
    for method in methods:
        trials.fill(name, method, options.seeds or seeds, **METHODS[method], **run)
    trials.report(name, methods, figure, "cpu_seconds")


class Random(Agent):
    """It has no network, so that only the loop is timed."""

    @property
    def plays_teams(self) -> bool:
        return True

    def batch_shape(self, spec: Spec) -> tuple[int, int]:
        return STEPS, ENVS

    def init(self, spec: Spec, key: Array) -> AgentState:
        return AgentState(spec, ())

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: Array, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        return random_action(state.spec, noise, timestep.action_mask), memory, ()

    def learn(self, state: AgentState, *_: Any) -> tuple[AgentState, dict]:
        return state, {}


def bare(env: Env, states: PyTree, masks: Array | None, key: Array) -> PyTree:
    """Steps at random and keeps the rows, as any rollout must. It never resets."""

    def step(carry: PyTree, keys: Array) -> PyTree:
        action = jax.vmap(random_action, (None, 0, 0))(env.spec, keys[0], carry[1])
        states, row = jax.vmap(env.step, (0, 0, 0, None))(carry[0], action, keys[1], 0.0)
        return (states, row.action_mask), (row.obs, row.reward, row.last)

    return jax.lax.scan(step, (states, masks), jax.random.split(key, (STEPS, 2, ENVS)))


def overhead(name: str, options: argparse.Namespace) -> None:
    env, key = jaxrl.make_env(name), jax.random.key(0)
    if env.on_host:
        return
    loop, state = jax.jit(collect), jaxrl.init(Random(), env, key)
    for _ in range(3):  # so that episodes end at their usual rate
        actors, window = loop(Random(), env, state, 0.0)
        state = state.replace(actors=actors)
    start = unpack(state.actors.env_state), state.actors.timestep.action_mask, key
    calls = (loop, Random(), env, state, 0.0), (jax.jit(bare), env, *start)
    ours, theirs = np.array([[seconds(*call) for call in calls] for _ in range(1 + PAIRS)])[1:].T
    print(
        f"{name}: {np.median(ours / theirs):.2f} times a bare scan of "
        f"{ENVS * STEPS / np.median(theirs):,.0f} steps/s, with {window.ended.sum()} resets"
    )


def seconds(function: Any, *arguments: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (scores, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--envs", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", type=int, help="by default 1, or 3 on Snake")
    parser.add_argument("--runs", type=Path, default=Path("runs/suites"))
    arguments = parser.parse_args()
    for task in arguments.envs:
        experiments[arguments.experiment](task, arguments)
