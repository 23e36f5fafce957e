"""Returns and advantages, each a sum backwards over time."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.losses.episodes import blend, chance, either, time_axis, time_first
from jaxrl.losses.masking import at_least_float32, same_shape
from jaxrl.tuning.scans import running_sums


def _sum_backwards(terms: Array, decay: ArrayLike, stop: Array) -> Array:
    """Solves y[t] = terms[t] + decay * (1 - stop[t]) * y[t + 1]."""
    _check_rate(decay, terms)
    if stop.dtype == bool:
        return jax.lax.stop_gradient(running_sums(terms, decay, stop, reverse=True))
    return jax.lax.stop_gradient(_sum_with_decays(terms, decay * (1 - stop)))


@jax.jit
def _sum_with_decays(terms: Array, decays: Array) -> Array:
    def join(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        (further, tail), (total, decay) = later, earlier
        crosses = decay != 0
        return total + jnp.where(crosses, decay * further, 0), jnp.where(crosses, decay * tail, 0)

    return jax.lax.associative_scan(join, (terms, decays.astype(terms.dtype)), reverse=True)[0]


def _check_rate(rate: ArrayLike, rewards: Array) -> None:
    if len(shape := jnp.shape(rate)) >= rewards.ndim:
        raise ValueError(
            f"gamma or lam has shape {shape}, but can have no time axis. Give a scalar, or one "
            f"for each sequence, with shape {rewards.shape[1:]}."
        )


def _one_step(rewards: Array, next_values: Array, terminated: Array, gamma: ArrayLike) -> Array:
    return at_least_float32(rewards) + blend(terminated, 0, gamma * at_least_float32(next_values))


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
    axis: int = 0,
) -> tuple[Array, Array]:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438).

        delta[t] = r[t] + gamma (1 - terminated[t]) V'[t] - V[t]
        A[t] = delta[t] + gamma lam (1 - done[t]) A[t + 1],  done = terminated or truncated

    Args:
        rewards: [T, ...], the reward that followed each action.
        values: [T, ...], V, the value of the observation that was acted on.
        next_values: [T, ...], V', the value of the true next observation, before any reset.
        terminated: [T, ...], whether the episode terminated, so nothing is bootstrapped.
        truncated: [T, ...], whether the episode was truncated, so V' is bootstrapped.
        gamma: The discount factor.
        lam: The trace decay: 0 gives delta, and 1 the n-step return minus V.
        axis: The time axis, if it is not the first.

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
    rewards, values, next_values, terminated, truncated = time_first(
        time_axis(axis, rewards=rewards), rewards, values, next_values, terminated, truncated
    )
    _check_rate(gamma, rewards)
    deltas = _one_step(rewards, next_values, terminated, gamma) - at_least_float32(values)
    done = either(terminated, truncated)
    advantages = _sum_backwards(deltas, at_least_float32(gamma) * at_least_float32(lam), done)
    targets = jax.lax.stop_gradient(advantages + at_least_float32(values))
    return jnp.moveaxis(advantages, 0, axis), jnp.moveaxis(targets, 0, axis)


def n_step_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    n: int | None = None,
    axis: int = 0,
) -> Array:
    """Bootstrapped n-step returns (Mnih et al. 2016, arXiv:1602.01783).

        R[t] = r[t] + ... + gamma^(k-1) r[t+k-1] + gamma^k (1 - terminated[t+k-1]) V'[t+k-1]

    k is n, or the number of steps left in the episode or the rollout if that is fewer.

    Args:
        rewards: [T, ...], the reward that followed each action.
        next_values: [T, ...], V', the value of the true next observation, before any reset.
        terminated: [T, ...], whether the episode terminated.
        truncated: [T, ...], whether the episode was truncated.
        gamma: The discount factor.
        n: A static number of steps. None means up to the end of the rollout.
        axis: The time axis, if it is not the first.

    Returns:
        R, [T, ...].

    >>> terminated, truncated = jnp.array([False, True, False]), jnp.zeros(3, bool)
    >>> n_step_returns(jnp.ones(3), jnp.full(3, 4.0), terminated, truncated, gamma=0.5).tolist()
    [1.5, 1.0, 3.0]
    """
    same_shape(rewards=rewards, next_values=next_values, terminated=terminated, truncated=truncated)
    if n is not None and n < 1:
        raise ValueError(f"n is {n}, but must be at least 1, or None for the whole rollout.")
    rewards, next_values, terminated, truncated = time_first(
        axis := time_axis(axis, rewards=rewards), rewards, next_values, terminated, truncated
    )
    if axis:
        _check_rate(gamma, rewards)
    one_step = _one_step(rewards, next_values, terminated, gamma)
    stop = either(terminated, truncated).at[-1:].set(True)
    # With float flags, only a truncation adds the bootstrap value, as a termination has none.
    cut = stop if stop.dtype == bool else at_least_float32(chance(truncated)).at[-1:].set(1)
    if n is None or n >= len(stop):
        returns = _sum_backwards(blend(cut, one_step, at_least_float32(rewards)), gamma, stop)
        return jnp.moveaxis(returns, 0, axis)

    def lengthen(returns: Array, _: None) -> tuple[Array, None]:
        later = gamma * jnp.roll(returns, -1, axis=0)
        longer = at_least_float32(rewards) + (
            later if stop.dtype == bool else blend(terminated, 0, later)
        )
        return blend(cut, one_step, longer).astype(returns.dtype), None

    returns = jax.lax.stop_gradient(jax.lax.scan(lengthen, one_step, length=n - 1)[0])
    return jnp.moveaxis(returns, 0, axis)


def discounted_returns(
    rewards: ArrayLike, done: ArrayLike, *, gamma: ArrayLike, axis: int = 0
) -> Array:
    """Monte-Carlo returns with no bootstrap (Sutton and Barto 2018, section 3.3).

        G[t] = r[t] + gamma (1 - done[t]) G[t + 1],  G[T] = 0

    Args:
        rewards: [T, ...], the reward that followed each action.
        done: [T, ...], whether the episode ended with this step.
        gamma: The discount factor.
        axis: The time axis, if it is not the first.

    Returns:
        G, [T, ...].

    >>> discounted_returns(jnp.ones(3), jnp.array([False, True, False]), gamma=0.5).tolist()
    [1.5, 1.0, 1.0]
    """
    same_shape(rewards=rewards, done=done)
    rewards, done = time_first(time_axis(axis, rewards=rewards), rewards, done)
    return jnp.moveaxis(_sum_backwards(at_least_float32(rewards), gamma, chance(done)), 0, axis)


def lambda_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
    axis: int = 0,
) -> Array:
    """Lambda-returns. Given max Q as V', they are those of Q(lambda) (Peng and Williams 1996),
    which PQN regresses on (Gallici et al. 2024, arXiv:2407.04811).

        G[t] = r[t] + gamma (1 - terminated[t]) V'[t] + gamma lam (1 - done[t]) (G[t + 1] - V'[t])

    The rollout's end counts as done.

    Args:
        rewards: [T, ...], the reward that followed each action.
        next_values: [T, ...], V', the value of the true next observation, before any reset.
        terminated: [T, ...], whether the episode terminated.
        truncated: [T, ...], whether the episode was truncated.
        gamma: The discount factor.
        lam: The trace decay: 0 gives one-step returns, and 1 those to the rollout's end.
        axis: The time axis, if it is not the first.

    Returns:
        G, [T, ...].

    >>> never = [False, False]
    >>> lambda_returns([1.0, 2.0], [8.0, 4.0], never, never, gamma=0.5, lam=0.5).tolist()
    [4.0, 4.0]
    """
    same_shape(rewards=rewards, next_values=next_values, terminated=terminated, truncated=truncated)
    rewards, next_values, terminated, truncated = time_first(
        time_axis(axis, rewards=rewards), rewards, next_values, terminated, truncated
    )
    stop, decay = (
        either(terminated, truncated).at[-1:].set(True),
        at_least_float32(gamma) * at_least_float32(lam),
    )
    _check_rate(decay, rewards)
    replaced = blend(stop, 0, decay * at_least_float32(next_values))
    terms = _one_step(rewards, next_values, terminated, gamma) - replaced
    return jnp.moveaxis(_sum_backwards(terms, decay, stop), 0, axis)


def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    log_ratios: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    lam: ArrayLike = 1.0,
    rho_max: ArrayLike = 1.0,
    c_max: ArrayLike = 1.0,
    axis: int = 0,
) -> tuple[Array, Array]:
    """V-trace, for actions that another policy mu took (Espeholt et al. 2018, arXiv:1802.01561).

        rho = min(rho_max, pi / mu),  c = min(c_max, pi / mu),  k = gamma lam (1 - done)
        e[t] = rho[t] delta[t] + k[t] c[t] e[t + 1]
        A[t] = rho[t] (delta[t] + k[t] e[t + 1])

    delta and done are as in `gae`, which this equals where pi = mu.

    Args:
        rewards: [T, ...], the reward that followed each action.
        values: [T, ...], V, the value of the observation that was acted on.
        next_values: [T, ...], V', the value of the true next observation, before any reset.
        log_ratios: [T, ...], log pi(a) - log mu(a). Record log mu(a) while acting.
        terminated: [T, ...], whether the episode terminated.
        truncated: [T, ...], whether the episode was truncated.
        gamma: The discount factor.
        lam: The trace decay.
        rho_max: The value at which a step's own importance ratio is clipped.
        c_max: The value at which the importance ratios in the trace are clipped.
        axis: The time axis, if it is not the first.

    Returns:
        The advantages A, which include rho, and the value targets V + e, both [T, ...].

    >>> ones, zeros, never = jnp.ones(2), jnp.zeros(2), jnp.zeros(2, bool)
    >>> log_ratios = jnp.log(jnp.array([0.5, 2.0]))
    >>> vtrace(ones, zeros, zeros, log_ratios, never, never, gamma=0.5)[0].tolist()
    [0.75, 1.0]
    """
    named = {
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "log_ratios": log_ratios,
        "terminated": terminated,
        "truncated": truncated,
    }
    same_shape(**named)
    rewards, values, next_values, log_ratios, terminated, truncated = time_first(
        time_axis(axis, rewards=rewards), *named.values()
    )
    stop, decay = (
        either(terminated, truncated).at[-1:].set(True),
        at_least_float32(gamma) * at_least_float32(lam),
    )
    _check_rate(decay, rewards)
    ratios = jnp.exp(at_least_float32(log_ratios))
    rho, c = jnp.minimum(ratios, rho_max), jnp.minimum(ratios, c_max)
    deltas = _one_step(rewards, next_values, terminated, gamma) - at_least_float32(values)
    errors = _sum_with_decays(rho * deltas, blend(stop, 0, decay * c))
    advantages = rho * (deltas + blend(stop, 0, decay * jnp.roll(errors, -1, 0)))
    advantages, targets = jax.lax.stop_gradient((advantages, errors + at_least_float32(values)))
    return jnp.moveaxis(advantages, 0, axis), jnp.moveaxis(targets, 0, axis)
