"""What --overlap gains, with a simulator that sleeps as long as learning takes, and on Pong."""

import functools
import statistics
import time
from typing import Any

import gymnasium
import numpy as np

from jaxrl.runs.config.layers import resolve
from jaxrl.runs.config.plan import list_runs
from jaxrl.runs.execute.benchmark import Stopwatch

ENVS, STEPS, PAIRS = 8, 16, 5
SLOW_LEARNER = {"num_envs": ENVS, "rollout_length": STEPS, "epochs": 40, "hidden_sizes": (512, 512)}


class Sleeper(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(2)

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        return np.ones(4, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(self.seconds)
        return np.ones(4, np.float32), float(action), False, False, {}


def prepared(env: Any, flags: dict[str, Any], overlap: bool = False) -> Stopwatch:
    preset = None if "Pong" in str(env) else "0.2"  # as the Atari preset, which scales nothing
    config = resolve("ppo", env, preset=preset, flags=flags | {"overlap": overlap})
    watch = Stopwatch(list_runs(config), 1)
    watch.run(1)
    return watch


def race(name: str, env: Any, flags: dict[str, Any], iterations: int) -> None:
    both = [prepared(env, flags, overlap) for overlap in (False, True)]
    speeds = [[np.divide(*each.run(iterations)) for each in both] for _ in range(PAIRS)]
    turns, overlapped = np.median(speeds, 0)
    gain = statistics.median(new / old for old, new in speeds)
    print(f"{name}: {turns:,.0f} steps/s in turn, {overlapped:,.0f} overlapped, {gain:.2f} times")


if __name__ == "__main__":
    awake = prepared(functools.partial(Sleeper, 0), SLOW_LEARNER)
    update = statistics.median(awake.run(1)[1] for _ in range(21))
    race("Sleeper", functools.partial(Sleeper, update / (ENVS * STEPS)), SLOW_LEARNER, 3)
    race("Pong", "envpool:Pong-v5", {}, 1)
