"""Compiler options for the programs that jaxrl compiles itself. No global setting is touched."""

import os
import sys
from typing import Any

import jax

_CPU = {
    "xla_cpu_prefer_vector_width": 512,
    # Level 3 takes a quarter longer to compile, and gives no faster code.
    "xla_backend_optimization_level": 2,
    # The default order exposes many small operations at once, which XLA then hands between threads.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def compiler_options(devices: int = 1) -> dict[str, Any]:
    """What `train` compiles with, for `jax.jit(..., compiler_options=)` around your own call.

    Only an outermost `jit` may set options. Those that XLA_FLAGS names are left to it.

    Args:
        devices: How many of this process's devices run the program at once.
    """
    return _for_cpu(_CPU | (_ONE_THREAD if devices >= usable_cores() else {}))


def hasty_options() -> dict[str, Any]:
    """For a program that runs only once."""
    return _for_cpu({"xla_backend_optimization_level": 0})


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _for_cpu(options: dict[str, Any]) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    return {k: v for k, v in options.items() if f"--{k}" not in os.environ.get("XLA_FLAGS", "")}
