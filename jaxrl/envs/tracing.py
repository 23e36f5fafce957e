"""A user's function is traced once when it is given, so that what JAX cannot do is named early."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl.errors import BadInput
from jaxrl.types import PyTree

_USE_JAX = "Use jax.numpy and jax.random in place of NumPy and math, and jnp.where in place of if."


def trace(
    name: str, function: Callable[..., Any], *arguments: Any, fix: str = _USE_JAX
) -> tuple[PyTree, list[bool]]:
    """The shapes of a function's results, and whether it reads each array of its arguments."""
    try:
        # A lambda, because JAX cannot refer weakly to a ufunc of NumPy.
        closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    except (TypeError, IndexError) as error:  # JAX's tracer errors are of these kinds
        cause = str(error).partition("\n")[0].rstrip(".")
        raise BadInput(f"JAX cannot trace {name} ({cause}). {fix}") from error
    jaxpr = closed.jaxpr
    read = {id(x) for x in (*jaxpr.outvars, *(x for each in jaxpr.eqns for x in each.invars))}
    return shapes, [id(x) in read for x in jaxpr.invars]
