"""Optimisations that decide when resets are computed.

The plain form computes a reset for every environment on every step. In every form, an environment
gets the same reset from the same key.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxprs_in_params

from jaxrl.tuning.choice import current

Reset = Callable[[Any, Array], Any]  # (what all environments share, [B] keys) -> [B] states

_BYTES, _WINDOW_BYTES = 256, 16 * 2**20
_OPERATION = 16  # the fixed cost of an operation, on top of the numbers that it computes
_TRIPS = 4  # the number of iterations that a `while_loop` is assumed to take


def are_early(state_bytes: int, length: int, envs: int) -> bool:
    """Returns whether to compute all the resets of a rollout in one batch before the scan.

    The reset states must be small, either individually or in total.
    """
    return current().early_resets and state_bytes <= max(_BYTES * envs, _WINDOW_BYTES // length)


def group_size(reset: Reset, shared: Any, keys: Array) -> int | None:
    """How many resets `only_due` should make at once, or None if they are too cheap for it."""
    if (budget := current().reset_work) is None:
        return None
    work = _work(jax.make_jaxpr(reset)(shared, keys[:1]).jaxpr)
    return max(1, min(len(keys) // 16, budget // work)) if work >= current().costly_reset else None


def choose(where: Array, chosen: Any, others: Any) -> Any:
    """Takes the environments `where` from `chosen`, and the rest from `others`."""
    return jax.tree.map(
        lambda x, y: jnp.where(jnp.expand_dims(where, range(1, x.ndim)), x, y), chosen, others
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def only_due(reset: Reset, size: int, shared: Any, keys: Array, due: Array, states: Any) -> Any:
    """`choose(due, reset(shared, keys), states)`, in groups of `size` for as long as any is due."""

    def renew(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        left, states = carry
        # A group that is not full repeats its first environment.
        places = jnp.nonzero(left, size=size, fill_value=left.argmax())[0]
        fresh = reset(shared, keys[places])
        states = jax.tree.map(lambda x, new: x.at[places].set(new), states, fresh)
        return left.at[places].set(False), states

    return jax.lax.while_loop(lambda carry: carry[0].any(), renew, (due, states))[1]


@only_due.defjvp
def _(reset: Reset, size: int, primals: Any, tangents: Any) -> Any:
    """Differentiates the plain form, since a loop of unknown length cannot be run backwards."""
    shared, keys, due, states = primals

    def plain(shared: Any, states: Any) -> Any:
        return choose(due, reset(shared, keys), states)

    return jax.jvp(plain, (shared, states), (tangents[0], tangents[3]))


def _work(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        trips = _TRIPS if equation.primitive.name == "while" else equation.params.get("length", 1)
        inner = sum(map(_work, jaxprs_in_params(equation.params)))
        numbers = sum(math.prod(getattr(x.aval, "shape", ())) for x in equation.outvars)
        total += trips * inner if inner else _OPERATION + numbers
    return total
