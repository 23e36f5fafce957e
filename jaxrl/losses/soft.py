"""The targets and losses of the soft actor-critic."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl.losses.episodes import blend
from jaxrl.losses.masking import at_least_float32, masked_mean, same_shape, selected


def soft_q_targets(
    rewards: ArrayLike,
    next_q_values: ArrayLike,
    next_log_probs: ArrayLike,
    terminated: ArrayLike,
    *,
    gamma: ArrayLike,
    temperature: ArrayLike,
) -> Array:
    """The regression targets of a soft critic (Haarnoja et al. 2018, arXiv:1812.05905).

        y = r + gamma (1 - terminated) (Q'(s', a') - alpha log pi(a'|s'))

    Args:
        rewards: [...], r.
        next_q_values: [...], Q' of an action a' sampled at the true next observation. With twin
            critics, pass the smaller of their values.
        next_log_probs: [...], the log-probability of a'.
        terminated: [...], whether the episode terminated. A time limit is bootstrapped.
        gamma: The discount factor.
        temperature: alpha.

    Returns:
        y, [...].

    >>> soft_q_targets([1, 1], [4, 4], [-1, -1], [False, True], gamma=0.5, temperature=2).tolist()
    [4.0, 1.0]
    """
    same_shape(
        rewards=rewards,
        next_q_values=next_q_values,
        next_log_probs=next_log_probs,
        terminated=terminated,
    )
    soft_values = at_least_float32(next_q_values) - temperature * at_least_float32(next_log_probs)
    return stop_gradient(at_least_float32(rewards) + blend(terminated, 0, gamma * soft_values))


def soft_policy_loss(
    log_probs: ArrayLike,
    q_values: ArrayLike,
    *,
    temperature: ArrayLike,
    mask: ArrayLike | None = None,
) -> Array:
    """The soft actor's loss (Haarnoja et al. 2018, arXiv:1812.05905).

        L = mean(alpha log pi(a|s) - Q(s, a))

    Args:
        log_probs: [...], of reparameterised samples a.
        q_values: [...], of those samples. The gradient passes through them to reach a, so hold the
            critic's parameters constant.
        temperature: alpha, held constant.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> float(soft_policy_loss([-1.0, -3.0], [1.0, 2.0], temperature=0.5))
    -2.5
    """
    same_shape(log_probs=log_probs, q_values=q_values, mask=mask)
    costs = stop_gradient(at_least_float32(temperature)) * selected(log_probs, mask)
    return masked_mean(costs - selected(q_values, mask), mask)


def temperature_loss(
    log_temperature: ArrayLike,
    log_probs: ArrayLike,
    *,
    target_entropy: ArrayLike,
    mask: ArrayLike | None = None,
) -> Array:
    """Raises the temperature while the entropy is under its target (Haarnoja et al. 2018,
    arXiv:1812.05905).

        L = -alpha mean(log pi(a|s) + target_entropy)

    Args:
        log_temperature: log alpha, a scalar.
        log_probs: [...], of sampled actions, held constant.
        target_entropy: Usually minus the number of action dimensions.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> float(temperature_loss(0.0, [2.0, 4.0], target_entropy=-1))
    -2.0
    """
    same_shape(log_probs=log_probs, mask=mask)
    shortfall = masked_mean(selected(log_probs, mask) + target_entropy, mask)
    return -jnp.exp(at_least_float32(log_temperature)) * stop_gradient(shortfall)
