"""What each speed trick gains: steps per second on a CPU, and operations on an H100.

    python experiments/tricks.py cpu [TRICK ...]
    python experiments/tricks.py h100 [TRICK ...]    # needs jax[cuda13], but no GPU

Each trick is turned off alone. On a CPU the two programs take turns in short trials, so run it on
an otherwise idle machine.
"""

import contextlib
import statistics
import sys
from collections.abc import Iterator
from unittest import mock

import jax
from jax import Array

from jaxrl.cli.startup import set_cpu_devices
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.config.plan import Placement
from jaxrl.runs.execute.benchmark import Stopwatch, count, plan_trials
from jaxrl.tuning.choice import default_for, using
from jaxrl.tuning.devices import usable_cores
from jaxrl.tuning.launches import absent_device

Off = dict | tuple | None

TRIALS = 21
CLASSIC = "ppo", "CartPole-v1", {"num_envs": 4, "rollout_length": 128}
SMALL = "ppo", "Pendulum-v1", {"num_envs": 8, "rollout_length": 32, "minibatches": 8}
WIDE = "ppo", "CartPole-v1", {"num_envs": 512, "rollout_length": 64, "minibatches": 8}
SPLIT = "ppo", "Acrobot-v1", {"num_envs": 8, "rollout_length": 128, "devices": 2}
GRU = "ppo", "CartPole-v1", {"memory": "gru"}
CONV = "ppo", "Breakout-MinAtar", {"torso": "conv", "num_envs": 16, "rollout_length": 16}


def sorting_shuffle(key: Array, count: int, size: int) -> Array:
    return jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, count))


# A workload, and what turns the trick off: settings of the tuning, or JAX's function for ours.
TRICKS = {
    "cpu": {
        "one thread": (SMALL, {"threads": False}),
        "compiler options": (SMALL, {"options": ()}),
        "flat weights": (SMALL, {"flat_weights": False}),
        "transposed gradients": (WIDE, {"transposed_gradients": False}),
        "shuffle": (WIDE, ("jaxrl.tuning.fitting.permutations", sorting_shuffle)),
        "one exchange": (SPLIT, ("jaxrl.tuning.fitting.sum_over_devices", jax.lax.psum)),
        "tanh": (WIDE, {"rational_tanh": False}),
        "early resets": (CLASSIC, {"early_resets": False}),
        "sliced convolutions": (CONV, {"sliced_convolutions": False}),
        "skipped words": (("unreal", "envpool:BabyAI-GoToLocal-v0", {}), {"skips": False}),
        "resets when due": (
            (
                "ppo",
                "craftax:Craftax-Classic-Symbolic-v1",
                {"num_envs": 32, "rollout_length": 8, "minibatches": 2},
            ),
            {"reset_work": None},
        ),
    },
    "h100": {
        "summed products": (CLASSIC, {"summed_products": False}),
        "packed rollouts": (CLASSIC, {"packed_rollouts": False}),
        "flat weights": (CLASSIC, {"flat_weights": False}),
        "softmax": (CLASSIC, {"narrow": 0}),
        "paired networks": (GRU, {"pairs": False}),
        "unrolled loops": (GRU, {"rollout_unroll": 1, "memory_unroll": 1}),
        "sums of logarithmic depth": (CLASSIC, {"log_depth": False}),
    },
}


@contextlib.contextmanager
def tricks(platform: str, off: Off) -> Iterator[None]:
    jax.clear_caches()
    tuning = (
        default_for(platform).replace(**off) if isinstance(off, dict) else default_for(platform)
    )
    with using(tuning), mock.patch(*off) if isinstance(off, tuple) else contextlib.nullcontext():
        yield


def on_a_cpu(placement: Placement, off: Off) -> str:
    watches = []
    for each in (None, off):
        with tricks("cpu", each):
            watches.append(Stopwatch(*placement))
    iterations = max(1, watches[0].calibrate() // 8)
    seconds = [[watch.run(iterations)[1] for watch in watches] for _ in range(TRIALS)]
    return f"{statistics.median(without / on for on, without in seconds):.2f} times as fast"


def on_an_h100(placement: Placement, off: Off) -> str:
    counts = []
    for each in (None, off):
        with tricks("gpu", each):
            counts.append(count(placement.runs, absent_device("h100")))
    return "; ".join(
        f"{x} {counts[0][x]}, without {counts[1][x]}" for x in ("operations", "host_launches")
    )


def main(hardware: str, *names: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    set_cpu_devices(usable_cores())
    for name in names or TRICKS[hardware]:
        (agent, env, flags), off = TRICKS[hardware][name]
        placement = plan_trials(resolve(agent, env, flags=flags))
        measure = on_a_cpu if hardware == "cpu" else on_an_h100
        print(f"{name}: {measure(placement, off)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
