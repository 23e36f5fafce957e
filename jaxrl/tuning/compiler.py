"""Compiler options for the programs that jaxrl compiles itself. No global setting is touched."""

import math
import os
from typing import Any

from jaxrl.tuning.choice import current, for_program


def compiler_options(devices: int = 1) -> dict[str, Any]:
    """Returns the compiler options that `train` uses for a large batch.

    Pass them to your own `jax.jit(..., compiler_options=)`. Only an outermost `jit` may set
    options. Any option that is named in XLA_FLAGS is left out, so that XLA_FLAGS decides it.

    On a CPU, `train` adds one more option when a batch is too small to gain from threads, which
    keeps each kernel on one thread. This function adds it only if `devices` take up all the cores.

    Args:
        devices: How many of this process's devices run the program at once.
    """
    return _unless_in_flags(for_program(math.inf, devices).options)


def one_off_options() -> dict[str, Any]:
    """Returns the compiler options for a program that runs only once."""
    return _unless_in_flags(current().one_off_options)


def _unless_in_flags(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    return {k: v for k, v in options if f"--{k}" not in os.environ.get("XLA_FLAGS", "")}
