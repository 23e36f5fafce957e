"""Several runs on one core: they act together under `vmap`, but learn fastest one by one."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl.tuning.choice import current


def in_turn(learn: Callable[..., Any]) -> Callable[..., Any]:
    """`learn`, which under `vmap` keeps one run's weights in the cache until it is done with them.

    That form has no gradient, so only the command line's program asks for it.
    """
    if not current().runs_in_turn:
        return learn

    def each_run(*arguments: Any) -> Any:
        *arrays, axis_name = arguments
        return jax.custom_batching.sequential_vmap(lambda *one: learn(*one, axis_name))(*arrays)

    return each_run
