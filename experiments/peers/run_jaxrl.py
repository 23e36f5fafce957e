"""jaxrl as a contestant. ROUTE says how it is compiled:

train       `jaxrl.train`, with the compiler options that it uses when called by itself
jit         `jaxrl.train` inside a `jax.jit` with no options
default, N  the command line's program, without --devices or with N
"""

import importlib
import os
import sys

import jax
from worker import LEARNING_RATE, SOLVED, STRIDE, Trial, Workload, serve

import jaxrl
from jaxrl.runs.benchmark import Trials
from jaxrl.runs.plan import Run
from jaxrl.training.program import select

KEY, ROUTE = jax.random.key(0), os.environ["ROUTE"]


def make(workload: Workload) -> tuple[jaxrl.types.Agent, jaxrl.types.Env]:
    agent = jaxrl.agents.PPO(
        learning_rate=LEARNING_RATE,
        num_envs=workload.num_envs,
        rollout_length=workload.rollout_length,
        minibatches=workload.minibatches,
        activation=workload.activation,
    )
    return agent, jaxrl.make_env(workload.env)


def prepare(workload: Workload) -> Trial:
    agent, env = make(workload)

    def score(states: jaxrl.types.TrainState, stacked: bool = True) -> float:
        each = [select(states, run) for run in range(workload.seeds)] if stacked else [states]
        returns = [jaxrl.evaluate(agent, state, env, KEY, 32)["return"].mean() for state in each]
        return float(sum(returns) / len(returns))

    if ROUTE not in ("train", "jit"):
        runs = [Run(seed, seed, {}, agent, env) for seed in range(workload.seeds)]
        trials = Trials(runs, None if ROUTE == "default" else int(ROUTE))
        start = trials.standing.latest

        def through_program() -> tuple[float, object]:
            trials.standing.latest, trials.placed = start, trials.program.place(start)
            steps, _ = trials.run(workload.iterations)
            return steps, lambda: score(trials.standing.latest)

        return through_program

    def train(key: jax.Array) -> tuple:
        return jaxrl.train(agent, env, key, workload.steps)

    many = workload.seeds > 1
    keys = jax.random.split(KEY, workload.seeds) if many else KEY
    options = jaxrl.training.compiler_options() if ROUTE == "train" else None
    program = jax.jit(jax.vmap(train) if many else train).lower(keys).compile(options)

    def through_train() -> tuple[float, object]:
        state, metrics = program(keys)
        steps = float(metrics["env_steps"][..., -1].sum())
        return steps, lambda: score(state, stacked=many)

    return through_train


def solve(workload: Workload, seed: int) -> int:
    (agent, env), key, state = make(workload), jax.random.key(seed), None
    while True:
        state, _ = jaxrl.train(agent, env, key, STRIDE, state)
        if jaxrl.evaluate(agent, state, env, key, 32)["return"].mean() >= SOLVED:
            return int(state.env_steps)


if __name__ == "__main__":
    if sys.argv[1] == "time":  # as with the peers, importing is no part of the compile time
        importlib.import_module("gymnax")
    serve(prepare, solve)
