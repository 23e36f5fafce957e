"""Compiler options for the programs that jaxrl compiles itself. No global setting is touched."""

from typing import Any

import jax


def compiler_options(once: bool = False) -> dict[str, Any]:
    """Options for the default device. A program that runs only `once` is compiled for haste."""
    if jax.default_backend() != "cpu":
        return {}
    if once:
        return {"xla_backend_optimization_level": 0}
    return {"xla_cpu_prefer_vector_width": 512}
