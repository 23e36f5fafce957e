"""How many devices a program takes, and when a CPU's cores are worth a device each."""

import os
import sys

import jax

from jaxrl.errors import BadInput

# Work is counted as rows x weights. Devices wait for each other in every optimiser step, and
# exchange all the weights' gradients, so each needs this much work and this many rows in between.
_STEP_WORK, _STEP_ROWS = 1_000_000, 64
_RUN_WORK = 2e10  # a few seconds; a shorter run does not earn back the longer compilation


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def local_gpus() -> int:
    return jax.local_device_count() if jax.default_backend() == "gpu" else 0


def free_devices(limit: int | None, on_host: bool = False) -> int | None:
    """The most devices that a run may choose among, or None if it has no choice.

    With no limit given, those are a CPU's cores. A host environment needs the cores itself.
    """
    if on_host or jax.process_count() > 1 or (limit is None and jax.default_backend() != "cpu"):
        return None
    return min(limit or jax.device_count(), jax.device_count())


def worth_splitting(weights: int, step_rows: int, run_rows: float) -> int:
    """The most cores that speed a run up, from the rows of an optimiser step and of all steps."""
    if weights * run_rows < _RUN_WORK:
        return 1
    return max(1, min(step_rows // _STEP_ROWS, weights * step_rows // _STEP_WORK))


def choose_devices(wanted: int | None, runs: int, on_host: bool) -> tuple[int, bool]:
    """How many devices to use, and whether they split each run's environments or the runs."""
    existing, processes = jax.device_count(), jax.process_count()
    if on_host and wanted not in (None, processes):
        raise BadInput(
            f"A host environment takes one device per process, but devices is {wanted}. "
            "Scale it with more processes."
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
