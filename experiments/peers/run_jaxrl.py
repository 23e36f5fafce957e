"""jaxrl as a contestant. ROUTE says how it is compiled:

train    `jaxrl.train` on one device; for several seeds, in a `jax.jit` with its compiler options
default  the command line's program, on the devices that it chooses for a long run
"""

import importlib
import math
import os
import sys

import jax
from worker import LEARNING_RATE, Trial, Workload, serve

import jaxrl
from jaxrl.runs.config.layers import Config, resolve
from jaxrl.runs.config.machine import devices_for
from jaxrl.runs.config.plan import list_runs
from jaxrl.runs.execute.benchmark import Stopwatch, count
from jaxrl.training.stacking import select
from jaxrl.tuning.choice import default_for, using
from jaxrl.tuning.launches import absent_device

KEY, ROUTE = jax.random.key(0), os.environ["ROUTE"]


def configure(workload: Workload) -> Config:
    flags = {name: getattr(workload, name) for name in ("num_envs", "rollout_length", "seeds")}
    steps = workload.minibatches
    own = {
        "ppo": {"minibatches": steps, "activation": workload.activation},
        "pqn": {"minibatches": steps, "epochs": 4, "optimizer": "adam"},
        "sac": {"gradient_steps": steps, "replay_size": workload.replay, "random_steps": 0},
    }
    flags |= own[workload.agent] | {"learning_rate": LEARNING_RATE, "hidden_sizes": (64, 64)}
    # This preset scales nothing and has the SAC of 2018, so the work equals the peers'.
    return resolve(workload.agent, workload.env, preset="0.2", flags=flags)


def prepare(workload: Workload) -> Trial:
    config = configure(workload)
    runs = list_runs(config)
    agent, env = runs[0].agent, runs[0].env

    def score(states: jaxrl.types.TrainState, stacked: bool = True) -> float:
        each = [select(states, run) for run in range(workload.seeds)] if stacked else [states]
        returns = [jaxrl.evaluate(agent, state, env, KEY, 32)["return"].mean() for state in each]
        return float(sum(returns) / len(returns))

    if ROUTE == "default":
        watch = Stopwatch(runs, devices_for(config, runs, steps=math.inf))
        start = watch.program.fetch(watch.placed)

        def through_program() -> tuple[float, object]:
            watch.placed = watch.program.place(start)
            return watch.run(workload.iterations)[0], lambda: score(
                watch.program.fetch(watch.placed)
            )

        return through_program

    def train(key: jax.Array) -> tuple:
        return jaxrl.train(agent, env, key, workload.steps)

    many = workload.seeds > 1
    keys = jax.random.split(KEY, workload.seeds) if many else KEY
    if not many:
        program = train
        train(keys)  # returns once it has compiled, and trains on in the background
    else:
        program = jax.jit(jax.vmap(train)).lower(keys).compile(jaxrl.training.compiler_options())

    def through_train() -> tuple[float, object]:
        state, metrics = program(keys)
        steps = float(metrics["env_steps"][..., -1].sum())
        return steps, lambda: score(state, stacked=many)

    return through_train


def launches(workload: Workload) -> dict:
    with using(default_for("gpu")):
        return count(list_runs(configure(workload)), absent_device("h100"))


if __name__ == "__main__":
    if sys.argv[1] == "time":  # as with the peers, importing is no part of the compile time
        importlib.import_module("gymnax")
    serve(prepare, launches)
