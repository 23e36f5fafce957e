"""Chooses how many devices a program uses, and when to treat a CPU's cores as devices."""

import os
import sys

import jax

from jaxrl.errors import BadInput

# Work is counted as samples x parameters. In every optimiser step the devices wait for each other
# and exchange all the gradients, so each device needs at least this much work and this many samples
# in a step.
_STEP_WORK, _STEP_ROWS = 1_000_000, 64
_RUN_WORK = 2e10  # a few seconds; a shorter run does not earn back the longer compilation


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def local_gpus() -> int:
    return jax.local_device_count() if jax.default_backend() == "gpu" else 0


def free_devices(limit: int | None, on_host: bool = False) -> int | None:
    """Returns the maximum number of devices that a run may use, or None if it has no choice.

    If no limit is given, only a CPU's cores are on offer. An environment that runs outside JAX
    needs those cores itself.
    """
    if on_host or jax.process_count() > 1 or (limit is None and jax.default_backend() != "cpu"):
        return None
    return min(limit or jax.device_count(), jax.device_count())


def worth_splitting(weights: int, step_rows: int, run_rows: float) -> int:
    """Returns the largest number of cores that speeds a run up.

    `weights` is the number of parameters. `step_rows` is the number of samples in one optimiser
    step, and `run_rows` is the number in all steps.
    """
    if weights * run_rows < _RUN_WORK:
        return 1
    return max(1, min(step_rows // _STEP_ROWS, weights * step_rows // _STEP_WORK))


def choose_devices(wanted: int | None, runs: int, on_host: bool) -> tuple[int, bool]:
    """Returns how many devices to use, and whether they split environments rather than runs."""
    existing, processes = jax.device_count(), jax.process_count()
    if on_host and wanted not in (None, processes):
        raise BadInput(
            f"A host environment takes one device per process, but devices is {wanted}. "
            "To use more devices, start more processes."
        )
    if on_host:
        return processes, processes > 1
    if wanted is None:
        wanted = existing if processes > 1 else min(free_devices(None) or 1, runs)
    if wanted > existing:
        simulate = f" To simulate them on a CPU, set JAX_NUM_CPU_DEVICES={wanted}."
        advice = simulate if jax.default_backend() == "cpu" else ""
        raise BadInput(f"devices is {wanted}, but there are only {existing}. Use fewer.{advice}")
    if wanted % processes:
        raise BadInput(f"{wanted} devices do not divide among {processes} processes.")
    return wanted, runs < wanted
