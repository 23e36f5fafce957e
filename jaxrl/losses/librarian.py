"""The loss of a controller that learns from whole, short episodes."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl.losses.episodes import time_axis
from jaxrl.losses.masking import same_shape, selected, weighted


def controller_loss(
    log_probs: ArrayLike,
    entropies: ArrayLike,
    values: ArrayLike,
    advantages: ArrayLike,
    returns: ArrayLike,
    *,
    entropy_weight: ArrayLike,
    value_weight: ArrayLike,
    mask: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """A3C's loss (Mnih et al. 2016, arXiv:1602.01783), summed over time and averaged over episodes.

        L = mean(sum_t (-A_t log pi(a_t) - c_H H_t + c_V (R_t - V_t)^2))

    A mean over steps would give each step less weight whenever the batch held long episodes.

    Args:
        log_probs: [T, ...], with one episode in each column.
        entropies: [T, ...], H.
        values: [T, ...], V.
        advantages: [T, ...], A, held constant.
        returns: [T, ...], R, held constant.
        entropy_weight: c_H.
        value_weight: c_V.
        mask: [T, ...], the steps of each episode. A column with none counts as a loss of 0.
        axis: The time axis, if it is not the first.

    Returns:
        A scalar.

    >>> ones = jnp.ones((3, 2))
    >>> weights = {"entropy_weight": 0.5, "value_weight": 0.25}
    >>> float(controller_loss(-ones, ones, ones, 2 * ones, 3 * ones, **weights))
    7.5
    """
    same_shape(
        log_probs=log_probs,
        entropies=entropies,
        values=values,
        advantages=advantages,
        returns=returns,
        mask=mask,
    )
    policy = -stop_gradient(selected(advantages, mask)) * selected(log_probs, mask)
    errors = stop_gradient(selected(returns, mask)) - selected(values, mask)
    steps = policy - entropy_weight * selected(entropies, mask) + value_weight * errors**2
    return jnp.mean(weighted(steps, mask).sum(time_axis(axis, log_probs=log_probs)))
