"""Learning from a teacher, beside PPO alone. The agents have their defaults, but for memory.

    python experiments/imitation.py MountainCar-v0    # DAgger from a teacher that sees more
    python experiments/imitation.py Pendulum-v1       # the same
    python experiments/imitation.py inventory         # cloning a rule, and fine-tuning with PPO

Runs that are in runs/imitation already are not trained again.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from inventory import Inventory

import jaxrl
from jaxrl.cli.startup import configure

RUNS, SEEDS = Path("runs/imitation"), {"seed": 100, "seeds": 5}
# The options that are drawn for each episode, and each method's shortest budget.
TASKS = {
    "MountainCar-v0": (
        {"force": [0.0008, 0.0012], "gravity": [0.002, 0.003]},
        {("dagger", "none"): 8000, ("ppo", "none"): 128_000},
    ),
    "Pendulum-v1": (
        {"m": [0.5, 1.5], "l": [0.7, 1.3]},
        {(a, m): n for a, n in [("dagger", 8000), ("ppo", 32_000)] for m in ("none", "gru")},
    ),
}
LEVEL, EPISODES = 1000, 512  # the rule orders up to this many items


def returns(name: str, agent: str, env: str, **settings: Any) -> np.ndarray:
    """Each seed's greedy return."""
    if not (summary := RUNS / name / "summary.json").exists():
        jaxrl.runs.run(agent, env, RUNS / name, quiet=True, eval_episodes=EPISODES, **settings)
    runs = json.loads(summary.read_text())["runs"]
    found = np.array([run["eval_greedy"]["return"] for run in runs])
    print(f"{name}: median {np.median(found):,.0f}, from {found.min():,.0f} to {found.max():,.0f}")
    return found


def privileged(env: str) -> None:
    """Of four budgets that double, the shortest that gains 90% of what the teacher gains over an
    untrained policy. Each budget is a run with its own annealing."""
    ranges, methods = TASKS[env]
    options = {"randomize": ranges, "observe_randomized": True}
    sighted = options | {"actor_sees_privileged": True}
    [best] = returns(f"{env}/teacher", "ppo", env, steps=2e6, env_options=sighted)
    settings = SEEDS | {"env": env, "env_options": options}
    untrained = returns(f"{env}/untrained", "ppo", steps=1, learning_rate=0, **settings)
    mark = best - 0.1 * (best - np.median(untrained))
    for (agent, memory), least in methods.items():
        own = {"teacher": RUNS / env / "teacher"} if agent == "dagger" else {}
        for steps in least * 2 ** np.arange(4):
            name = f"{env}/{agent}-{memory}-{steps}"
            if (
                np.median(returns(name, agent, memory=memory, steps=steps, **own, **settings))
                >= mark
            ):
                print(f"{agent} with memory {memory} reaches {mark:.0f} with {steps:,} steps")
                break


def rule(obs: np.ndarray) -> float:
    """Orders what the stock and the orders under way lack to reach the level."""
    return float(np.clip(LEVEL - obs[:4].sum(), 0, 500))


def inventory() -> None:
    env, rows, totals = Inventory(), [], np.zeros(1000)
    for episode in range(len(totals)):
        obs, over = env.reset(seed=episode)[0], False
        while not over:
            rows += [(obs, rule(obs))] * (episode < 100)
            obs, reward, _, over, _ = env.step(np.float32([rule(obs)]))
            totals[episode] += reward
    print(f"rule: {totals.mean():,.0f} +/- {1.96 * totals.std() / len(totals) ** 0.5:,.0f}")
    RUNS.mkdir(parents=True, exist_ok=True)
    np.savez(RUNS / "rule.npz", obs=[x for x, _ in rows], action=[x for _, x in rows])
    task, seeds = "inventory:Inventory", SEEDS | {"seeds": 3}
    returns("cloned", "bc", task, dataset=RUNS / "rule.npz", steps=5e4, **seeds)
    returns("fine-tuned", "ppo", task, init_from=RUNS / "cloned", steps=3e5, **seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*TASKS, "inventory"])
    configure()
    inventory() if (task := parser.parse_args().task) == "inventory" else privileged(task)
