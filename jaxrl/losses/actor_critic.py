"""The losses of A2C and PPO."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl.losses.masking import (
    Axes,
    at_least_float32,
    known,
    masked_mean,
    same_shape,
    selected,
    standardized,
)
from jaxrl.tuning import softmax


def policy_gradient_loss(
    log_probs: ArrayLike, advantages: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """The policy-gradient surrogate (Williams 1992; Mnih et al. 2016, arXiv:1602.01783).

        L = -mean(A log pi(a))

    Args:
        log_probs: [...], the joint log-probability of each action taken.
        advantages: [...], A, held constant.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> float(policy_gradient_loss(jnp.array([-1.0, -2.0]), jnp.array([1.0, 3.0])))
    3.5
    """
    same_shape(log_probs=log_probs, advantages=advantages, mask=mask)
    return masked_mean(-stop_gradient(selected(advantages, mask)) * selected(log_probs, mask), mask)


def ppo_clip_loss(
    log_probs: ArrayLike,
    old_log_probs: ArrayLike,
    advantages: ArrayLike,
    *,
    clip: ArrayLike | tuple[ArrayLike, ArrayLike],
    mask: ArrayLike | None = None,
) -> Array:
    """PPO's clipped surrogate (Schulman et al. 2017, arXiv:1707.06347).

        L = -mean(min(rho A, clip(rho, 1 - low, 1 + high) A)),  rho = pi(a) / pi_old(a)

    Args:
        log_probs: [...], the joint log-probability of each action under the current policy.
        old_log_probs: [...], the same under the policy that acted, held constant.
        advantages: [...], A, held constant.
        clip: (low, high), or one number for both. They are distances from 1, not bounds on the
            ratio: (0.2, 0.28) keeps the ratio between 0.8 and 1.28. A pair with 0.5 <= low < 1 <=
            high looks like bounds and raises an error, unless it is traced and so cannot be
            checked.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> log_probs, old_log_probs = jnp.log(jnp.array([0.8])), jnp.log(jnp.array([0.4]))
    >>> float(ppo_clip_loss(log_probs, old_log_probs, jnp.array([2.0]), clip=0.25))
    -2.5
    """
    same_shape(log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages, mask=mask)
    low, high = _distances(clip, jnp.asarray(log_probs).shape)
    advantages = stop_gradient(selected(advantages, mask))
    log_ratio = selected(log_probs, mask) - stop_gradient(selected(old_log_probs, mask))
    # Choosing before the exponential keeps the gradient finite where a clipped ratio overflows.
    bound = jnp.where(advantages >= 0, 1 + at_least_float32(high), 1 - at_least_float32(low))
    ratio = jnp.exp(stop_gradient(log_ratio))
    clipped = jnp.where(advantages >= 0, ratio > bound, ratio < bound)
    ratio = jnp.where(clipped, bound, jnp.exp(jnp.where(clipped, 0, log_ratio)))
    return masked_mean(-ratio * advantages, mask)


def value_loss(
    values: ArrayLike,
    targets: ArrayLike,
    *,
    old_values: ArrayLike | None = None,
    clip: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Array:
    """Half the mean squared error, optionally clipped (Engstrom et al. 2020, arXiv:2005.12729).

        L = mean((V - y)^2) / 2
        L = mean(max((V - y)^2, (V_old + clip(V - V_old, -eps, eps) - y)^2)) / 2   with `clip`

    Args:
        values: [...], V.
        targets: [...], y, held constant.
        old_values: [...], V_old, held constant. Needed with `clip`.
        clip: eps, or None for no clipping.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> float(value_loss(jnp.array([1.0, 2.0]), jnp.array([3.0, 2.0])))
    1.0
    """
    same_shape(values=values, targets=targets, old_values=old_values, mask=mask)
    values, targets = selected(values, mask), stop_gradient(selected(targets, mask))
    errors = (values - targets) ** 2
    if isinstance(clip, tuple | list):
        raise ValueError(f"clip is {clip}, but value clipping is symmetric. Give one number.")
    if clip is not None:
        if old_values is None:
            raise ValueError(
                "clip is set but old_values is not. Pass the values that were acted on."
            )
        old_values = stop_gradient(selected(old_values, mask))
        clipped = jnp.clip(values, old_values - clip, old_values + clip)
        clipped_errors = (clipped - targets) ** 2
        errors = jnp.where(clipped_errors > errors, clipped_errors, errors)
    return masked_mean(errors, mask) / 2


def categorical_entropy(logits: ArrayLike) -> Array:
    """The entropy of a softmax (Shannon 1948; as a bonus, Mnih et al. 2016, arXiv:1602.01783).

        H = -sum_a p(a) log p(a),  p = softmax(logits),  0 log 0 = 0

    Args:
        logits: [..., actions]; -inf marks an impossible action.

    Returns:
        H in nats, [...].

    >>> round(float(categorical_entropy(jnp.array([0.0, 0.0, -jnp.inf]))), 4)
    0.6931
    """
    return softmax.entropy(at_least_float32(logits))


def standardize(x: ArrayLike, *, mask: ArrayLike | None = None, axis: Axes = None) -> Array:
    """Shifts and scales a batch, as is usual for advantages (Andrychowicz et al. 2021,
    arXiv:2006.05990).

        y = (x - mean(x)) / sqrt(var(x) + 1e-16),  with the population variance

    Args:
        x: [...].
        mask: [...], the weights in both statistics. Entries of weight 0 come back as 0.
        axis: The axes to take the statistics over, such as the axis of one prompt's answers. None
            means all axes.

    Returns:
        y, [...].

    >>> mask = jnp.array([True, True, False])
    >>> standardize(jnp.array([1.0, 3.0, 100.0]), mask=mask).round(5).tolist()
    [-1.0, 1.0, 0.0]
    """
    same_shape(x=x, mask=mask)
    return standardized(x, mask, axis=axis)


def _distances(clip: Any, shape: tuple[int, ...]) -> tuple[ArrayLike, ArrayLike]:
    """How far below and above 1 a ratio may go."""
    is_pair = isinstance(clip, tuple | list)
    sides = clip if is_pair else (clip, clip)
    if len(sides) != 2 or not all(_broadcasts(jnp.shape(side), shape) for side in sides):
        raise ValueError(f"clip is {clip}, but must be a number or a tuple (low, high).")
    low, high = map(known, sides)
    if (low < 0).any() or (high < 0).any():
        raise ValueError(f"clip is {clip}, but distances from 1 are 0 or more, as in (0.2, 0.28).")
    if is_pair and low.ndim == high.ndim == 0 and 0.5 <= low < 1 <= high:
        raise ValueError(
            f"clip is {clip}, which looks like bounds on the ratio, but must be distances from 1. "
            f"Write ({1 - low:.6g}, {high - 1:.6g})."
        )
    return sides[0], sides[1]


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)
