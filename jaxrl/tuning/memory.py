"""How much memory there is, and how much arrays and compiled programs take."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import psutil

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def program_bytes(compiled: Any) -> int:
    """Returns the bytes that the compiler reserves for a program on one device."""
    sizes = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + outputs


def device_memory() -> int:
    """Returns the bytes that one device offers. On a CPU, the tightest memory limit decides."""
    stats = jax.local_devices()[0].memory_stats() or {}
    container = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    limits = [psutil.virtual_memory().total, *([] if container == "max" else [int(container)])]
    if hasattr(psutil, "RLIMIT_AS"):  # `ulimit -v`
        limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
        limits += [] if limit == psutil.RLIM_INFINITY else [_addresses_left(limit)]
    return stats.get("bytes_limit", min(limits))


@functools.cache
def _addresses_left(limit: int) -> int:
    """Returns the address space left. It is cached, so a run's arrays are not counted twice."""
    return max(limit - psutil.Process().memory_info().vms, 0)


def shares_the_hosts_memory() -> bool:
    return jax.default_backend() == "cpu"


def separate_memories(devices: int) -> int:
    """A CPU's devices share one memory; an accelerator's each have their own."""
    return 1 if shares_the_hosts_memory() else devices
