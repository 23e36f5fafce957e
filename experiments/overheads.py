"""Measures what the divergence guard, logging and checkpoints cost, and memory in a longer run.

Run it on an otherwise idle machine:  python experiments/overheads.py [STEPS]
"""

import resource
import statistics
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jaxrl
from jaxrl.runs.config.layers import Run
from jaxrl.runs.execute.benchmark import Stopwatch
from jaxrl.runs.execute.group import Group
from jaxrl.training import loop


def guard_cost(pairs: int = 25) -> float:
    """On A2C's small batches, where it weighs most: the median slowdown over alternating trials."""
    runs = [Run(0, 0, {}, jaxrl.agents.A2C(), jaxrl.make_env("CartPole-v1"))]
    guarded = Stopwatch(runs, 1)
    jax.clear_caches()
    with mock.patch.object(loop, "_non_finite", lambda *_: jnp.zeros(len(loop.FAULTS), bool)):
        unguarded = Stopwatch(runs, 1)
    return statistics.median(guarded.run(200)[1] / unguarded.run(200)[1] for _ in range(pairs)) - 1


def run_costs(steps: int) -> None:
    """The host's share of a default run, and the peak memory at a tenth of it and at its end."""
    peaks, starts, times = [], [], []
    train, run_chunk = Group.train, Group._run_chunk

    def noted_chunk(*arguments: Any) -> None:
        starts.append(time.perf_counter())
        run_chunk(*arguments)

    def timed(group: Group) -> bool:
        done = train(group)
        times.append(time.perf_counter() - starts[0])  # start-up ends with the first chunk
        return done

    def note_peak(row: dict) -> None:
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)

    patched = mock.patch.multiple(Group, train=timed, _run_chunk=noted_chunk)
    with tempfile.TemporaryDirectory() as out, patched:
        summary = jaxrl.runs.run(
            "ppo", "CartPole-v1", out, steps=steps, callback=note_peak, quiet=True
        )
    print(
        f"{times[0]:.0f} s, of which {1 - summary['train_seconds'] / times[0]:.1%} outside chunks"
    )
    print(
        f"peak memory: {peaks[len(peaks) // 10]:.0f} MiB at a tenth, {peaks[-1]:.0f} MiB at the end"
    )


if __name__ == "__main__":
    run_costs(int(float(sys.argv[1])) if sys.argv[1:] else 6_000_000)
    print(f"the guard costs {guard_cost():.1%}")
