"""Process-wide settings, which only the command line may change. The user's own always win."""

import contextlib
import os
import sys
from pathlib import Path

import jax

from jaxrl.cli import compilation_cache
from jaxrl.envs.registry import names_code
from jaxrl.runs.config.layers import read_config
from jaxrl.runs.config.naming import is_own_agent, is_own_teacher
from jaxrl.tuning.devices import usable_cores

_MOST_DEVICES = 1024


def configure() -> None:
    """Turns the compilation cache on, and gives each core a CPU device."""
    compilation_cache.turn_on()
    set_cpu_devices(usable_cores())


def set_cpu_devices(count: int) -> None:
    """Does nothing if the user has chosen a number, or JAX has made its devices already."""
    in_flags = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not in_flags and "JAX_NUM_CPU_DEVICES" not in os.environ:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def make_recorded_devices(config: str | Path | None) -> None:
    """Makes as many CPU devices as a stored run chose, since they decide its minibatches."""
    table = read_config(config) if config and os.path.isfile(config) else {}
    devices = table.get("devices") if table.get("auto_devices") is True else None
    if isinstance(devices, int) and usable_cores() < devices <= _MOST_DEVICES:
        set_cpu_devices(devices)


def find_local_code(
    agent: str | None = None, env: str | None = None, teacher: str | None = None
) -> None:
    """Makes the working folder importable if any of the names is the user's own code.

    Only then, because libraries try optional imports, which a stranger's run folder could answer.
    """
    is_own = is_own_agent(agent) or names_code(env or "") or is_own_teacher(teacher)
    if is_own and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
