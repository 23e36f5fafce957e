"""Two networks of one shape as one batched network, which takes half the kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.tuning.choice import current

_MOST_ROWS = 2**17  # with more, a kernel's launch is nothing beside the memory that pairing takes


def pairs(rows: int, inputs: int, recurrent: bool) -> bool:
    """Whether to pair actor and critic. Unpaired and without memory, a rollout drops the critic."""
    tuning = current()
    is_wide = tuning.paired_inputs is not None and inputs >= tuning.paired_inputs
    return is_wide and rows <= _MOST_ROWS and (recurrent or tuning.acting is None)


def paired(function: Callable[[Any], Any], one: Any, other: Any) -> tuple[Any, Any]:
    """`function(one), function(other)`, for trees of equal shapes."""
    both = jax.vmap(function)(jax.tree.map(lambda *two: jnp.stack(two), one, other))
    halves = jax.tree.map(lambda x: list(jnp.unstack(x)), both)
    return tuple(jax.tree.transpose(jax.tree.structure(both), jax.tree.structure([0, 0]), halves))
