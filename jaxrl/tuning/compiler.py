"""Compiler options for the programs that jaxrl compiles itself. No global setting is touched."""

import math
import os
from typing import Any

from jaxrl.tuning.choice import current, for_program


def compiler_options(devices: int = 1) -> dict[str, Any]:
    """What `train` compiles a large batch with, for `jax.jit(..., compiler_options=)` of your own.

    On a CPU, `train` adds one option for a batch too small to gain from threads: it keeps each
    kernel on one. Here that is added only if `devices` take up all cores. Only an outermost `jit`
    may set options. Those that XLA_FLAGS names are left to it.

    Args:
        devices: How many of this process's devices run the program at once.
    """
    return _unless_in_flags(for_program(math.inf, devices).options)


def one_off_options() -> dict[str, Any]:
    """For a program that runs only once."""
    return _unless_in_flags(current().one_off_options)


def _unless_in_flags(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    return {k: v for k, v in options if f"--{k}" not in os.environ.get("XLA_FLAGS", "")}
