"""Estimates of the KL divergence from the log-probabilities of samples alone."""

from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.errors import unknown
from jaxrl.losses.masking import same_shape, selected

_ESTIMATORS = {
    "k1": lambda log_ratio: -log_ratio,
    "k2": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: jnp.expm1(log_ratio) - log_ratio,
}


def kl_estimate(
    log_probs: ArrayLike,
    other_log_probs: ArrayLike,
    *,
    kind: Literal["k1", "k2", "k3"] = "k3",
    mask: ArrayLike | None = None,
) -> Array:
    """KL(p || q) at each sample, where p drew the samples (Schulman 2020, "Approximating KL
    Divergence").

        k1 = -log r,  k2 = (log r)^2 / 2,  k3 = r - 1 - log r,  with r = q(x) / p(x)

    The means of k1 and k3 are unbiased, and k2 and k3 are never negative. Pass the policy that drew
    the samples first: `(old_log_probs, log_probs)` for PPO's KL, and `(log_probs,
    reference_log_probs)` for a penalty that keeps a model near its reference.

    Both arguments get a gradient, with the samples held fixed. For p, the mean gradient of k2 is
    then that of KL(p || q), that of k3 is that of KL(q || p), and that of k1 is 0.

    Args:
        log_probs: [...], log p(x).
        other_log_probs: [...], log q(x).
        kind: The estimator.
        mask: [...]. Entries of weight 0 come back as 0; `masked_mean` applies the other weights.

    Returns:
        The estimates in nats, [...].

    >>> kl_estimate(jnp.array([-1.0, -3.0]), jnp.array([-2.0, -1.0]), kind="k2").tolist()
    [0.5, 2.0]
    """
    same_shape(log_probs=log_probs, other_log_probs=other_log_probs, mask=mask)
    if kind not in _ESTIMATORS:
        raise unknown("kind", str(kind), _ESTIMATORS)
    return _ESTIMATORS[kind](selected(other_log_probs, mask) - selected(log_probs, mask))
