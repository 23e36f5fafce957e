"""minGRU beside the GRU: `speed` on a CPU, and `scores` on tasks that need memory.

python experiments/memory.py speed
python experiments/memory.py scores [TASK ...]    # POPGym's tasks need `pip install popgym`
"""

import statistics
import sys

import jax

import jaxrl
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.execute.benchmark import Stopwatch, plan_trials

KINDS, SEEDS = ("gru", "mingru"), (100,)
SHAPES = {
    "defaults": {},
    "16 x 128": {"num_envs": 16, "rollout_length": 128},
    "4 x 128": {"num_envs": 4, "rollout_length": 128},
}
# The environment, its options, and the steps.
TASKS = {
    "MemoryChain": ("MemoryChain-bsuite", {"memory_length": 30}, 300_000),
    **{
        name: (f"gymnasium:popgym:popgym-{name}Easy-v0", {}, 200_000)
        for name in ("RepeatFirst", "RepeatPrevious", "PositionOnlyCartPole")
    },
}


def speed() -> None:
    for name, shape in SHAPES.items():
        configs = [resolve("ppo", "CartPole-v1", flags=shape | {"memory": x}) for x in KINDS]
        watches = [Stopwatch(plan_trials(config).runs, 1) for config in configs]
        seconds = [[watch.run(2)[1] for watch in watches] for _ in range(15)]
        ratio = statistics.median(gru / mingru for gru, mingru in seconds)
        print(f"{name}: minGRU is {ratio:.2f} times as fast", flush=True)


def scores(*tasks: str) -> None:
    for task in tasks or TASKS:
        name, options, steps = TASKS[task]
        env = jaxrl.make_env(name, **options)
        for kind in KINDS:
            agent, returns = jaxrl.agents.PPO(memory=kind), []
            for key in map(jax.random.key, SEEDS):
                state, _ = jaxrl.train(agent, env, key, steps)
                returns.append(jaxrl.evaluate(agent, state, env, key, greedy=True)["return"].mean())
            print(task, kind, *(f"{x:.2f}" for x in returns), flush=True)


if __name__ == "__main__":
    {"speed": speed, "scores": scores}[sys.argv[1]](*sys.argv[2:])
