"""The losses of A2C and PPO."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl.losses.masking import masked_mean, same_shape, selected, standardized, wide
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
    clip: ArrayLike,
    mask: ArrayLike | None = None,
) -> Array:
    """PPO's clipped surrogate (Schulman et al. 2017, arXiv:1707.06347).

        L = -mean(min(rho A, clip(rho, 1 - eps, 1 + eps) A)),  rho = pi(a) / pi_old(a)

    Args:
        log_probs: [...], the joint log-probability of each action under the current policy.
        old_log_probs: [...], the same under the policy that acted, held constant.
        advantages: [...], A, held constant.
        clip: eps.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> log_probs, old_log_probs = jnp.log(jnp.array([0.8])), jnp.log(jnp.array([0.4]))
    >>> float(ppo_clip_loss(log_probs, old_log_probs, jnp.array([2.0]), clip=0.25))
    -2.5
    """
    same_shape(log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages, mask=mask)
    advantages = stop_gradient(selected(advantages, mask))
    log_ratio = selected(log_probs, mask) - stop_gradient(selected(old_log_probs, mask))
    # Choosing before the exponential keeps the gradient finite where a clipped ratio overflows.
    bound = jnp.where(advantages >= 0, 1 + wide(clip), 1 - wide(clip))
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
        clip: eps; None does not clip.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> float(value_loss(jnp.array([1.0, 2.0]), jnp.array([3.0, 2.0])))
    1.0
    """
    same_shape(values=values, targets=targets, old_values=old_values, mask=mask)
    values, targets = selected(values, mask), stop_gradient(selected(targets, mask))
    errors = (values - targets) ** 2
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
    return softmax.entropy(wide(logits))


def standardize(x: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Shifts and scales a batch, as is usual for advantages (Andrychowicz et al. 2021,
    arXiv:2006.05990).

        y = (x - mean(x)) / sqrt(var(x) + 1e-16),  with the population variance

    Args:
        x: [...]; the statistics are taken over all axes.
        mask: [...], the valid entries. The others enter no statistic and come back as 0.

    Returns:
        y, [...].

    >>> mask = jnp.array([True, True, False])
    >>> standardize(jnp.array([1.0, 3.0, 100.0]), mask=mask).round(5).tolist()
    [-1.0, 1.0, 0.0]
    """
    same_shape(x=x, mask=mask)
    return standardized(x, mask)
