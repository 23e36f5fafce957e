"""Process-wide JAX settings, which only the command line may change.

Values that the user has set always take precedence.
"""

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
    """Sets the number of CPU devices, unless the user has set it or JAX has created them."""
    in_flags = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not in_flags and "JAX_NUM_CPU_DEVICES" not in os.environ:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def make_recorded_devices(config: str | Path | None) -> None:
    """Creates as many CPU devices as a stored run used, since that affects its minibatches."""
    table = read_config(config) if config and os.path.isfile(config) else {}
    devices = table.get("devices") if table.get("auto_devices") is True else None
    if isinstance(devices, int) and usable_cores() < devices <= _MOST_DEVICES:
        set_cpu_devices(devices)


def find_local_code(
    agent: str | None = None, env: str | None = None, teacher: str | None = None
) -> None:
    """Makes the working folder importable if any of the names refers to the user's own code.

    It is not importable otherwise, because libraries try optional imports, and a file in someone
    else's run folder could be imported in that way.
    """
    is_own = is_own_agent(agent) or names_code(env or "") or is_own_teacher(teacher)
    if is_own and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
