"""jaxrl as a contestant: `jaxrl.train`, or with JAXRL_DEVICES the command line's program."""

import os

import gymnax  # noqa: F401  (as with the peers, importing is no part of the compile time)
import jax
from worker import LEARNING_RATE, SOLVED, STRIDE, Trial, Workload, serve

import jaxrl
from jaxrl.runs.benchmark import Trials
from jaxrl.runs.plan import Run
from jaxrl.training.program import select

KEY = jax.random.key(0)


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

    def score(state: jaxrl.types.TrainState) -> float:
        return float(jaxrl.evaluate(agent, state, env, KEY, 32)["return"].mean())

    if "JAXRL_DEVICES" in os.environ:
        runs = [Run(seed, seed, {}, agent, env) for seed in range(workload.seeds)]
        trials = Trials(runs, int(os.environ["JAXRL_DEVICES"]))
        start = trials.standing.latest

        def through_program() -> tuple[float, object]:
            trials.standing.latest, trials.placed = start, trials.program.place(start)
            steps, _ = trials.run(workload.iterations)
            return steps, lambda: score(select(trials.standing.latest, 0))

        return through_program

    def train(key: jax.Array) -> tuple:
        return jaxrl.train(agent, env, key, workload.steps)

    many = workload.seeds > 1
    keys = jax.random.split(KEY, workload.seeds) if many else KEY
    program = jax.jit(jax.vmap(train) if many else train).lower(keys).compile()

    def through_train() -> tuple[float, object]:
        state, metrics = program(keys)
        steps = float(metrics["env_steps"][..., -1].sum())
        return steps, lambda: score(select(state, 0) if many else state)

    return through_train


def solve(workload: Workload, seed: int) -> int:
    (agent, env), key, state = make(workload), jax.random.key(seed), None
    while True:
        state, _ = jaxrl.train(agent, env, key, STRIDE, state)
        if jaxrl.evaluate(agent, state, env, key, 32)["return"].mean() >= SOLVED:
            return int(state.env_steps)


if __name__ == "__main__":
    serve(prepare, solve)
