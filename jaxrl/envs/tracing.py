"""Traces a user's function as soon as it is given, so that tracing errors are reported early."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl.errors import BadInput
from jaxrl.types import PyTree

_USE_JAX = "Use jax.numpy and jax.random in place of NumPy and math, and jnp.where in place of if."


def trace(
    name: str, function: Callable[..., Any], *arguments: Any, fix: str = _USE_JAX
) -> tuple[PyTree, list[bool]]:
    """Returns the shapes of a function's results, and whether it reads each of its input arrays."""
    try:
        # The lambda is needed because JAX cannot hold a weak reference to a NumPy ufunc.
        closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    except (TypeError, IndexError) as error:  # JAX's tracer errors are of these kinds
        cause = str(error).partition("\n")[0].rstrip(".")
        raise BadInput(f"JAX cannot trace {name} ({cause}). {fix}") from error
    jaxpr = closed.jaxpr
    read = {id(x) for x in (*jaxpr.outvars, *(x for each in jaxpr.eqns for x in each.invars))}
    return shapes, [id(x) in read for x in jaxpr.invars]
