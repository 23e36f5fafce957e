"""The returns of several agents that act in one episode."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.losses.episodes import either, time_axis
from jaxrl.losses.masking import same_shape
from jaxrl.losses.returns import discounted_returns


def mixed_returns(
    rewards: ArrayLike,
    done: ArrayLike,
    *,
    gamma: ArrayLike,
    mean_ratio: ArrayLike,
    completed: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """The team's return mixed with each agent's own (Singh et al. 2019, arXiv:1812.09755).

        G[t, i] = r[t, i] + gamma (1 - done[t, i]) G[t + 1, i]
        U[t, i] = r[t, i] + gamma (1 - done[t, i]) (1 - completed[t, i]) U[t + 1, i]
        R[t, i] = mean_ratio mean_j G[t, j] + (1 - mean_ratio) U[t, i]

    Args:
        rewards: [T, ..., A], the reward that followed each agent's action.
        done: [T, ..., A], whether the episode ended with this step. Nothing is bootstrapped.
        gamma: The discount factor.
        mean_ratio: 1 gives the team's return, a mean over all A slots, and 0 the agent's own.
        completed: [T, ..., A], whether the agent left its slot, so that later rewards in that slot
            belong to another agent.
        axis: The time axis, if it is not the first.

    Returns:
        R, [T, ..., A].

    >>> rewards, done = jnp.array([[1.0, 3.0], [2.0, 6.0]]), jnp.zeros((2, 2), bool)
    >>> mixed_returns(rewards, done, gamma=1.0, mean_ratio=0.5).tolist()
    [[4.5, 7.5], [3.0, 5.0]]
    """
    same_shape(rewards=rewards, done=done, completed=completed)
    if time_axis(axis, rewards=rewards) == len(shape := jnp.asarray(rewards).shape) - 1:
        raise ValueError(f"The rewards have shape {shape}, but need agents last, after time.")
    slots = own = discounted_returns(rewards, done, gamma=gamma, axis=axis)
    if completed is not None:
        own = discounted_returns(rewards, either(done, completed), gamma=gamma, axis=axis)
    team = slots.mean(-1, keepdims=True)
    return jax.lax.stop_gradient(mean_ratio * team + (1 - mean_ratio) * own)
