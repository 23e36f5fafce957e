"""Returns and advantages, each a sum backwards over time."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.losses.masking import same_shape, wide
from jaxrl.tuning.scans import running_sums


def _sum_backwards(terms: Array, decay: ArrayLike, stop: Array) -> Array:
    """Solves y[t] = terms[t] + decay * y[t + 1], where `stop[t]` drops the second term."""
    if terms.ndim == 0:
        raise ValueError("The rewards have shape (), but time must be their first axis.")
    return jax.lax.stop_gradient(running_sums(terms, decay, stop, reverse=True))


def _one_step(
    rewards: ArrayLike, next_values: ArrayLike, terminated: ArrayLike, gamma: ArrayLike
) -> Array:
    return wide(rewards) + jnp.where(jnp.asarray(terminated, bool), 0, gamma * wide(next_values))


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
) -> tuple[Array, Array]:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438).

        delta[t] = r[t] + gamma (1 - terminated[t]) V'[t] - V[t]
        A[t] = delta[t] + gamma lam (1 - done[t]) A[t + 1],  done = terminated or truncated

    Args:
        rewards: [T, ...], the reward that followed each action.
        values: [T, ...], V, the value of the observation that was acted on.
        next_values: [T, ...], V', the value of the true next observation, before any reset.
        terminated: [T, ...], the episode ended for good, so nothing is bootstrapped.
        truncated: [T, ...], the episode was cut short, so V' is bootstrapped.
        gamma: The discount.
        lam: The trace decay: 0 gives delta, and 1 the n-step return minus V.

    Returns:
        The advantages A and the value targets A + V, both [T, ...].

    >>> rewards, values = jnp.array([1.0, 2.0, 3.0]), jnp.array([2.0, 4.0, 6.0])
    >>> next_values = jnp.array([4.0, 10.0, 8.0])
    >>> terminated, truncated = jnp.zeros(3, bool), jnp.array([False, True, False])
    >>> gae(rewards, values, next_values, terminated, truncated, gamma=0.5, lam=0.5)[0].tolist()
    [1.75, 3.0, 1.0]
    """
    same_shape(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )
    deltas = _one_step(rewards, next_values, terminated, gamma) - wide(values)
    done = jnp.asarray(terminated, bool) | jnp.asarray(truncated, bool)
    advantages = _sum_backwards(deltas, wide(gamma) * wide(lam), done)
    return advantages, jax.lax.stop_gradient(advantages + wide(values))


def n_step_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    n: int | None = None,
) -> Array:
    """Bootstrapped n-step returns (Mnih et al. 2016, arXiv:1602.01783).

        R[t] = r[t] + ... + gamma^(k-1) r[t+k-1] + gamma^k (1 - terminated[t+k-1]) V'[t+k-1]

    k is n, or the number of steps left in the episode or the window if that is fewer.

    Args:
        rewards: [T, ...], the reward that followed each action.
        next_values: [T, ...], V', the value of the true next observation, before any reset.
        terminated: [T, ...], the episode ended for good.
        truncated: [T, ...], the episode was cut short.
        gamma: The discount.
        n: A static number of steps; None reaches to the window's end.

    Returns:
        R, [T, ...].

    >>> terminated, truncated = jnp.array([False, True, False]), jnp.zeros(3, bool)
    >>> n_step_returns(jnp.ones(3), jnp.full(3, 4.0), terminated, truncated, gamma=0.5).tolist()
    [1.5, 1.0, 3.0]
    """
    same_shape(rewards=rewards, next_values=next_values, terminated=terminated, truncated=truncated)
    if n is not None and n < 1:
        raise ValueError(f"n is {n}, but must be at least 1, or None for the whole window.")
    one_step = _one_step(rewards, next_values, terminated, gamma)
    done = jnp.asarray(terminated, bool) | jnp.asarray(truncated, bool)
    stop = done.at[-1:].set(True)
    if n is None or n >= len(stop):
        return _sum_backwards(jnp.where(stop, one_step, wide(rewards)), gamma, stop)

    def lengthen(returns: Array, _: None) -> tuple[Array, None]:
        longer = wide(rewards) + gamma * jnp.roll(returns, -1, axis=0)
        return jnp.where(stop, one_step, longer), None

    return jax.lax.stop_gradient(jax.lax.scan(lengthen, one_step, length=n - 1)[0])


def discounted_returns(rewards: ArrayLike, done: ArrayLike, *, gamma: ArrayLike) -> Array:
    """Monte-Carlo returns with no bootstrap (Sutton and Barto 2018, section 3.3).

        G[t] = r[t] + gamma (1 - done[t]) G[t + 1],  G[T] = 0

    Args:
        rewards: [T, ...], the reward that followed each action.
        done: [T, ...], the episode ended with this step.
        gamma: The discount.

    Returns:
        G, [T, ...].

    >>> discounted_returns(jnp.ones(3), jnp.array([False, True, False]), gamma=0.5).tolist()
    [1.5, 1.0, 1.0]
    """
    same_shape(rewards=rewards, done=done)
    return _sum_backwards(wide(rewards), gamma, jnp.asarray(done, bool))
