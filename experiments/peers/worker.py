"""What the contestants share: the workloads, and how `compare.py` talks to each one's process."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple


class Workload(NamedTuple):
    """Networks are 2 x 64 MLPs. PPO and PQN take 4 epochs, and SAC `minibatches` steps of 256."""

    env: str
    num_envs: int
    rollout_length: int
    minibatches: int
    seeds: int
    iterations: int  # in one timed run
    activation: str = "tanh"
    agent: str = "ppo"
    replay: int = 2**20

    @property
    def steps(self) -> int:
        return self.num_envs * self.rollout_length * self.iterations


LEARNING_RATE = 1e-3

CPU = {
    "classic": Workload("CartPole-v1", 4, 128, 4, 1, 150),
    "seeds": Workload("CartPole-v1", 4, 128, 4, 16, 16),
    "wide": Workload("CartPole-v1", 512, 64, 8, 1, 5),
    "minatar": Workload("Breakout-MinAtar", 64, 128, 8, 1, 6, "relu"),
    "acrobot": Workload("Acrobot-v1", 8, 128, 4, 1, 80),
    "small": Workload("Pendulum-v1", 8, 32, 8, 1, 160),
    "mountain": Workload("MountainCar-v0", 24, 64, 4, 1, 50),
    "pqn": Workload("CartPole-v1", 32, 32, 8, 1, 80, "relu", "pqn"),
    "sac": Workload("Pendulum-v1", 16, 1, 16, 1, 80, "relu", "sac"),
    "sac-small": Workload("Pendulum-v1", 16, 1, 16, 1, 80, "relu", "sac", 2**11),
}
GPU = {
    "classic": CPU["classic"]._replace(iterations=200),
    "seeds": CPU["seeds"]._replace(seeds=1024, iterations=60),
    "wide": CPU["wide"]._replace(num_envs=8192, iterations=40),
    "minatar": CPU["minatar"]._replace(iterations=40),
    "minatar-wide": CPU["minatar"]._replace(num_envs=4096, iterations=20),
    "pqn": CPU["pqn"]._replace(iterations=200),
    "sac": CPU["sac"]._replace(iterations=500),
}

# Trains. Gives the steps taken, and a function for the mean return over the seeds.
Trial = Callable[[], tuple[float, Callable[[], float]]]


def serve(
    prepare: Callable[[Workload], Trial], count: Callable[[Workload], Any] | None = None
) -> None:
    """Compiles and then times one trial for each line of input, or counts an update's launches."""
    task, workload = sys.argv[1], Workload(*json.loads(sys.argv[2]))
    if task == "count" and count is not None:
        _reply(**count(workload))
        return
    began = time.perf_counter()
    trial = prepare(workload)
    _reply(compile_seconds=time.perf_counter() - began)
    for line in sys.stdin:
        began = time.perf_counter()
        steps, score = trial()
        speed = steps / (time.perf_counter() - began)
        _reply(steps_per_second=speed, score=score() if line.strip() == "score" else None)


def _reply(**figures: float | None) -> None:
    print(json.dumps(figures), flush=True)
