"""The intrinsic reward and the manager's loss of FeUdal Networks.

Throughout, cos(a, b) = a . b / (|a| |b|), which is 0 if either is zero.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl.losses.actor_critic import policy_gradient_loss
from jaxrl.losses.episodes import blend, chance, either, time_axis, time_first
from jaxrl.losses.masking import at_least_float32, same_shape, selected
from jaxrl.losses.returns import n_step_returns


def unit(x: Array) -> Array:
    """Scales the last axis to length 1. Zero stays zero, with a finite gradient."""
    return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-12)


def cosine(a: Array, b: Array) -> Array:
    """[..., d], [..., d] -> [...]."""
    return (unit(a) * unit(b)).sum(-1)


def goal_rewards(
    states: ArrayLike,
    next_states: ArrayLike,
    goals: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    horizon: int,
    axis: int = 0,
) -> Array:
    """The worker's intrinsic reward (Vezhnevets et al. 2017, arXiv:1703.01161).

        r[t] = (1 - terminated[t]) / c  sum_{i=0..c-1} cos(s'[t] - s[t - i], g[t - i])

    r[t] is the reward for action t, which led to s'[t]. Terms that reach back before the start of
    the episode or the rollout are 0.

    Args:
        states: [T, ..., d], s, the manager's state at the observation that was acted on.
        next_states: [T, ..., d], s', the same at the true next observation.
        goals: [T, ..., d], g, the goals that were acted on.
        terminated: [T, ...], whether the episode terminated.
        truncated: [T, ...], whether the episode was truncated.
        horizon: c, a static number of steps.
        axis: The time axis of the flags, if it is not the first.

    Returns:
        r, [T, ...], with no gradient.

    >>> states, never = jnp.arange(4.0)[:, None], jnp.zeros(3, bool)
    >>> rewards = goal_rewards(states[:-1], states[1:], jnp.ones((3, 1)), never, never, horizon=2)
    >>> rewards.round(3).tolist()
    [0.5, 1.0, 1.0]
    """
    same_shape(states=states, next_states=next_states, goals=goals)
    same_shape(terminated=terminated, truncated=truncated)
    axis = _checked_axis(at_least_float32(states), terminated, horizon, axis)
    states, next_states, goals, terminated, truncated = time_first(
        axis, states, next_states, goals, terminated, truncated
    )
    done = either(terminated, truncated)
    old, new, aims = stop_gradient(
        (at_least_float32(states), at_least_float32(next_states), unit(at_least_float32(goals)))
    )
    certain = done if done.dtype == bool else done == 1
    # The endings before each time step.
    time, ends = jnp.arange(len(done)), jnp.cumsum(certain, 0) - certain

    def add(lag: Array, total: Array) -> Array:
        earlier = jnp.maximum(time - lag, 0)
        within = ((ends[earlier] == ends).T & (time >= lag)).T
        cosines = (unit(new - old[earlier]) * aims[earlier]).sum(-1)
        if done.dtype != bool:
            goes_on = jnp.log1p(-jnp.where(certain, 0, done))
            lasted = jnp.cumsum(goes_on, 0) - goes_on
            cosines *= jnp.exp(lasted - lasted[earlier]).astype(cosines.dtype)
        return total + jnp.where(within, cosines, 0)

    zeros = jnp.zeros(done.shape, jnp.result_type(old, new, aims))
    rewards = blend(terminated, 0, jax.lax.fori_loop(0, horizon, add, zeros) / horizon)
    return jnp.moveaxis(rewards, 0, axis)


def state_changes(
    states: ArrayLike, next_states: ArrayLike, done: ArrayLike, *, horizon: int, axis: int = 0
) -> Array:
    """The movement by which a goal is judged (Vezhnevets et al. 2017, arXiv:1703.01161).

        D[t] = s'[t + k - 1] - s[t]

    k is c, or the number of steps left in the episode or the rollout if that is fewer.

    Args:
        states: [T, ..., d], s, the manager's state at the observation that was acted on.
        next_states: [T, ..., d], s', the same at the true next observation.
        done: [T, ...], whether the episode ended with this step.
        horizon: c, a static number of steps.
        axis: The time axis of the flags, if it is not the first.

    Returns:
        D, [T, ..., d], with no gradient.

    >>> states, done = jnp.arange(5.0)[:, None], jnp.array([True, False, False, False])
    >>> state_changes(states[:-1], states[1:], done, horizon=2)[:, 0].tolist()
    [1.0, 2.0, 2.0, 1.0]
    """
    same_shape(states=states, next_states=next_states)
    axis = _checked_axis(at_least_float32(states), done, horizon, axis)
    states, next_states, done = time_first(
        axis, at_least_float32(states), at_least_float32(next_states), chance(done)
    )
    if done.dtype == bool:
        time = jnp.expand_dims(jnp.arange(len(done)), range(1, done.ndim))
        end = jax.lax.cummin(jnp.where(done, time, len(done) - 1), reverse=True)
        reached = jnp.take_along_axis(
            next_states, jnp.minimum(time + horizon - 1, end)[..., None], 0
        )
    else:  # the expected state is computed as a return with no reward and no discount
        zeros = jnp.zeros_like(next_states)
        ends = zeros.astype(bool), zeros + done[..., None]
        reached = n_step_returns(zeros, next_states, *ends, gamma=1.0, n=horizon)
    return jnp.moveaxis(stop_gradient(reached - states), 0, axis)


def transition_policy_loss(
    goals: ArrayLike, changes: ArrayLike, advantages: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """The manager's transition policy gradient (Vezhnevets et al. 2017, arXiv:1703.01161).

        L = -mean(A cos(D, g))

    The cosine is the log-density of a von Mises-Fisher model of the direction travelled.

    Args:
        goals: [..., d], g.
        changes: [..., d], D, from `state_changes`, held constant.
        advantages: [...], A, held constant.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> goals, changes = jnp.array([[1.0, 0.0]]), jnp.array([[-3.0, 4.0]])
    >>> round(float(transition_policy_loss(goals, changes, jnp.array([2.0]))), 4)
    1.2
    """
    same_shape(goals=goals, changes=changes)
    same_shape(advantages=advantages, mask=mask)
    _check_rows(at_least_float32(goals), "goals", at_least_float32(advantages), "advantages")
    rows = None if mask is None else jnp.asarray(mask)[..., None]
    cosines = cosine(stop_gradient(selected(changes, rows)), selected(goals, rows))
    return policy_gradient_loss(cosines, advantages, mask=mask)


def _checked_axis(states: Array, done: ArrayLike, horizon: int, axis: int) -> int:
    _check_rows(states, "states", jnp.asarray(done), "the end flags")
    if horizon < 1:
        raise ValueError(f"horizon is {horizon}, but must be at least 1.")
    return time_axis(axis, done=done)


def _check_rows(vectors: Array, name: str, scalars: Array, other: str) -> None:
    if vectors.ndim == 0 or vectors.shape[:-1] != scalars.shape:
        raise ValueError(
            f"{name} have shape {vectors.shape} but {other} have shape {scalars.shape}. "
            f"They must be equal but for the last axis of {name}."
        )
