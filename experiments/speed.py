"""Times each agent, and how PPO's time and memory grow, as `jaxrl bench` does.

Run it on an otherwise idle machine:  python experiments/speed.py [agents] [defaults] [growth]
"""

import statistics
import sys
import time
from typing import Any

import jax
from tables import RESULTS, replace_rows

import jaxrl
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.execute.benchmark import Stopwatch, measure, plan_trials

AGENTS: list[tuple[str, str, dict[str, Any]]] = [
    ("ppo", "SparseGrid", {"curiosity": True}),
    ("feudal", "KeyDoor", {}),
    ("ic3net", "PredatorPrey-easy", {}),
    ("librarian", "ModuleLibrary-frozen", {}),
    ("unreal", "WordRoom", {}),
]
GENERAL = [
    *((agent, "CartPole-v1") for agent in ("ppo", "a2c", "impala", "pqn")),
    *(("ppo", "Pendulum-v1"), ("ppo", "Breakout-MinAtar"), ("sac", "Pendulum-v1")),
]
BASE = {"num_envs": 16, "rollout_length": 32, "seeds": 2}


def bench(agent: str, env: str, preset: str | None = None, **flags: Any) -> dict[str, Any]:
    runs = plan_trials(resolve(agent, env, preset=preset, flags=flags)).runs
    return measure(runs, 1, steps=None, repeats=5, split=False, profile=None)


def agents() -> None:
    for agent, env, flags in AGENTS:
        found = bench(agent, env, **flags)
        row = {
            "agent": " ".join([agent, *(f"{name}={value}" for name, value in flags.items())]),
            "env": env,
            "batch": f"{found['num_envs']} x {found['rollout_length']}",
            "steps_per_second": round(found["steps_per_second"]),
            "compile_seconds": round(found["compile_seconds"], 1),
            **{f"kernels_per_{loop}": count for loop, count in found["kernels"].items()},
        }
        print(row, flush=True)
        replace_rows(RESULTS / "speed.csv", [row], ["agent"])


def defaults() -> None:
    """Today's defaults against those of 0.2, in alternating trials of about half a second."""
    for agent, env in GENERAL:
        configs = [resolve(agent, env, preset=name) for name in ("none", "0.2")]
        watches = [Stopwatch(plan_trials(config).runs, 1) for config in configs]
        for watch in watches:
            watch.run(80)  # past SAC's random steps
        counts = [max(round(0.5 * 4 / watch.run(4)[1]), 1) for watch in watches]
        trials = [[w.run(n) for w, n in zip(watches, counts, strict=True)] for _ in range(7)]
        new, old = zip(*([steps / seconds for steps, seconds in x] for x in trials), strict=True)
        ratio = statistics.median(a / b for a, b in zip(new, old, strict=True))
        print(f"{agent} {env}: {statistics.median(new):,.0f} steps/s, {ratio:.2f} of 0.2's")


def growth() -> None:
    base = bench("ppo", "CartPole-v1", **BASE)
    for name, size in BASE.items():
        large = bench("ppo", "CartPole-v1", **BASE | {name: 10 * size})
        slower = 10 * base["steps_per_second"] / large["steps_per_second"]
        larger = large["program_bytes"] / base["program_bytes"]
        print(f"10 x {name}: {slower:.1f} x the time, {larger:.1f} x the memory", flush=True)
    train = jax.jit(jaxrl.train, static_argnums=3)
    for steps in (10**5, 10**9):
        arguments = jaxrl.agents.PPO(), jaxrl.make_env("CartPole-v1"), jax.random.key(0), steps
        lowered, began = train.lower(*arguments), time.perf_counter()
        lowered.compile()
        print(f"jaxrl.train for {steps:,} steps compiles in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    parts = {"agents": agents, "defaults": defaults, "growth": growth}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"Unknown part {unknown.pop()}. Choose from: {', '.join(parts)}.")
    for part in sys.argv[1:] or parts:
        parts[part]()
