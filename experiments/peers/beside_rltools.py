"""jaxrl beside RLtools, a C++ library, on RLtools' own PPO benchmark. Compiling is not timed.

    python experiments/peers/beside_rltools.py

It needs g++ and OpenBLAS (on Debian, libopenblas-dev), and installs RLtools under .peers/. Run it
on an otherwise idle machine.
"""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import jax
from compare import HERE, HOME, install

import jaxrl
from jaxrl.agents import PPO

SEEDS = range(100, 111)
BENCHMARK = {"num_envs": 4, "rollout_length": 1024, "epochs": 2, "minibatches": 16}
BENCHMARK |= {"activation": "relu", "gamma": 0.9, "gae_lambda": 0.95, "entropy_weight": 0.0}
BENCHMARK |= {"learning_rate": 1e-3, "anneal_learning_rate": False, "initial_std": 2.0}
# An agent and its steps.
OURS = {
    "jaxrl, same work": (PPO(**BENCHMARK), 303_104),
    "jaxrl, defaults": (PPO(), 140_000),
}

Trial = Callable[[int], tuple[float, float]]  # a seed -> seconds, greedy return


def rltools() -> Trial:
    home = Path(install(HOME / "rltools", ["--no-deps", "rltools==2.2.1"])).parents[1]
    [headers], program = home.glob("**/rl_tools/include"), home / "rltools_ppo"
    flags = [
        "-std=c++17",
        "-O3",
        "-ffast-math",
        "-march=native",
        "-DRL_TOOLS_BACKEND_ENABLE_OPENBLAS",
    ]
    source = HERE / "rltools_ppo.cpp"
    subprocess.run(["g++", *flags, "-I", headers, source, "-lopenblas", "-o", program], check=True)

    def trial(seed: int) -> tuple[float, float]:
        variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        output = subprocess.check_output(program, input=str(seed), text=True, env=variables)
        seconds, score = map(float, output.split()[-2:])
        return seconds, score

    return trial


def ours(agent: PPO, steps: int) -> Trial:
    env = jaxrl.make_env("Pendulum-v1")

    def trial(seed: int) -> tuple[float, float]:
        key = jax.random.key(seed)
        state, began = jaxrl.init(agent, env, key), time.perf_counter()
        state, _ = jaxrl.train(agent, env, key, steps, state)
        seconds = time.perf_counter() - began
        return seconds, float(jaxrl.evaluate(agent, state, env, key, greedy=True)["return"].mean())

    trial(0)
    return trial


def main() -> None:
    field = {"RLtools": rltools(), **{name: ours(*each) for name, each in OURS.items()}}
    rounds = [{name: trial(seed) for name, trial in field.items()} for seed in SEEDS]
    for name in field:
        seconds, score = (statistics.median(x[name][i] for x in rounds) for i in (0, 1))
        ratio = statistics.median(x["RLtools"][0] / x[name][0] for x in rounds)
        print(f"{name}: {seconds:.2f} s, {ratio:.2f} times RLtools, return {score:.0f}")


if __name__ == "__main__":
    main()
